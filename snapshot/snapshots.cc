#include "snapshot/snapshots.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/session/stall_timer.h"

namespace tiepoint {

absl::StatusOr<Snapshots::Copied> Snapshots::Take(const State& state, PreparedSave& save,
                                                  Custody::Use use, const SaveOptions& options) {
  const bool overlaps =
      options.on_copied || std::ranges::any_of(save.declaration.fragments, [](const Fragment& one) {
        return one.view.memory.copy_later;
      });
  absl::Status begun = AwaitCopies(options.wait);
  if (begun.ok()) begun = custody_->Begin(state, save, use, packer_, options.wait);
  if (!begun.ok()) {
    Skip();
    return begun;
  }
  std::promise<absl::Status> outcome;
  copied_ = outcome.get_future().share();
  if (!overlaps) {
    // Complete the snapshot now, so that a kill right after the call finds it whole.
    outcome.set_value(Complete(nullptr));
    TP_RETURN_IF_ERROR(copied_.get());
    return copied_;
  }
  copier_ = std::jthread([this, use, name = save.request.name(), on_copied = options.on_copied,
                          outcome = std::move(outcome)]() mutable {
    const absl::Status status = Complete(on_copied);
    // A save reports its own failure, and a job that has lost a rank soon finds that out.
    if (!status.ok() && use == Custody::Use::kRescue && !absl::IsAborted(status))
      warn_(status.message(),
            absl::StrCat("the snapshot ", Quote(name), " is dropped: ", status.message()));
    outcome.set_value(status);
  });
  return copied_;
}

absl::Status Snapshots::Complete(const std::function<absl::Status()>& on_copied) {
  absl::Status status = packer_.Complete();
  if (on_copied) status.Update(on_copied());
  return custody_->Finish(status);
}

void Snapshots::Skip() {
  AwaitCopies({}).IgnoreError();
  custody_->Skip();
}

absl::Status Snapshots::AwaitCopies(const WaitOptions& wait) const {
  for (StallTimer timer(wait, absl::InfiniteDuration());
       copied_.valid() &&
       copied_.wait_for(absl::ToChronoMilliseconds(kPollInterval)) != std::future_status::ready;) {
    TP_RETURN_IF_ERROR(timer.CheckInterrupt());
  }
  return absl::OkStatus();
}

}  // namespace tiepoint
