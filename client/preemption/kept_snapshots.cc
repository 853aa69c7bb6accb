#include "client/preemption/kept_snapshots.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/session/stall_timer.h"
#include "shard/geometry/checksum.h"

namespace tiepoint {

absl::StatusOr<std::unique_ptr<KeptSnapshots>> KeptSnapshots::Start(Session& session,
                                                                    std::string_view target,
                                                                    const JobOptions& options) {
  absl::StatusOr<std::unique_ptr<SnapshotMemory>> memory = SnapshotMemory::Create();
  TP_ASSIGN_OR_RETURN(KeeperLink keeper, KeeperLink::Open(session, target, options, memory));
  return std::unique_ptr<KeptSnapshots>(
      new KeptSnapshots(*std::move(memory), std::move(keeper), session, options));
}

KeptSnapshots::KeptSnapshots(std::unique_ptr<SnapshotMemory> memory, KeeperLink keeper,
                             Session& session, const JobOptions& options)
    : memory_(std::move(memory)),
      keeper_(std::move(keeper)),
      warn_(OncePerTopic(options.connect.on_warning)),
      finished_(session.Place(), v1::ReduceRequest::TOPIC_SNAPSHOT) {
  session.BeforeReport([this](const std::string& name, const std::string& attempt) {
    saves_.set_reported_name(name);
    saves_.set_reported_attempt(attempt);
    memory_->Note(saves_);
  });
}

absl::Status KeptSnapshots::Prepare(int64_t bytes) {
  // For the record and the attached files.
  constexpr int64_t kSpare = 1 << 20;
  constexpr int64_t kMostBytes = int64_t{1} << 56;
  background_ = {};
  bytes = std::clamp<int64_t>(bytes, 0, kMostBytes) + kSpare;
  TP_RETURN_IF_ERROR(memory_->CheckRoomFor(bytes));
  // A snapshot meets any failure again.
  background_ = std::jthread([this, bytes](const std::stop_token& stop) {
    memory_->Reserve(bytes, /*in_use=*/-1, stop).IgnoreError();
  });
  return absl::OkStatus();
}

absl::Status KeptSnapshots::AwaitCopies(const WaitOptions& wait) {
  for (StallTimer timer(wait, absl::InfiniteDuration()); is_copying_;) {
    TP_RETURN_IF_ERROR(timer.CheckInterrupt());
    absl::SleepFor(absl::Microseconds(200));
  }
  return absl::OkStatus();
}

absl::Status KeptSnapshots::SettleLast(const WaitOptions& wait) {
  if (last_buffer_ < 0) return absl::OkStatus();
  const uint64_t last = count_;
  absl::StatusOr<v1::Reduced> result = absl::CancelledError("");
  const absl::Status waited = finished_.Await(last, wait);
  if (!waited.ok()) return InContext("the snapshot before this one is not yet whole", waited);
  result = finished_.ResultOf(last).value_or(result);
  // A rank that has skipped it has had an error of its own.
  if (!result.ok() && !absl::IsCancelled(result.status())) return result.status();
  const int buffer = std::exchange(last_buffer_, -1);
  if (!result.ok() || result->any_flag()) return absl::OkStatus();
  if (result->lowest() == result->highest()) {
    whole_buffer_ = buffer;
    return absl::OkStatus();
  }
  warn_("differ",
        "the ranks have given one snapshot different names or steps, so it cannot be rescued; "
        "every rank must take the same snapshots");
  return absl::OkStatus();
}

absl::StatusOr<KeptSnapshots::Begun> KeptSnapshots::Begin(PreparedSave& save,
                                                          const WaitOptions& wait) {
  absl::Status settled = AwaitCopies(wait);
  if (settled.ok()) settled = SettleLast(wait);
  keeper_.Check();
  const int saving = saving_buffer_;
  if (settled.ok() && saving >= 0) whole_buffer_ = saving;
  absl::StatusOr<Begun> begun = settled.ok() ? CopyInto(1 - whole_buffer_, save) : settled;
  if (!begun.ok()) {
    Skip();
    return begun;
  }
  last_buffer_ = begun->buffer;
  begun->contribution.set_round(++count_);
  begun->contribution.set_value(
      Checksum(absl::StrCat(save.request.step(), " ", save.request.name())));
  return begun;
}

absl::StatusOr<KeptSnapshots::Begun> KeptSnapshots::CopyInto(int buffer, PreparedSave& save) {
  background_ = {};
  v1::SnapshotRecord record = RecordOf(save);
  const auto record_size = static_cast<int64_t>(record.ByteSizeLong());
  Begun begun{buffer};
  std::span<std::byte> bytes;
  std::vector<Fragment>& fragments = save.declaration.fragments;
  TP_RETURN_IF_ERROR(
      copies_[buffer].TakeAll(fragments, [&](int64_t size) -> absl::StatusOr<std::span<std::byte>> {
        begun.record = {size, size + record_size};
        TP_RETURN_IF_ERROR(memory_->Reserve(begun.record.end, saving_buffer_));
        TP_ASSIGN_OR_RETURN(bytes, memory_->Invalidate(buffer));
        return bytes;
      }));
  for (int i = 0; i < record.offsets_size(); ++i)
    record.set_offsets(i, fragments[i].view.memory.address - bytes.data());
  if (!record.SerializeToArray(&bytes[begun.record.begin], static_cast<int>(record_size)))
    return absl::InternalError("cannot record a snapshot");
  return begun;
}

void KeptSnapshots::Skip() {
  // Contributions must come in order.
  AwaitCopies({}).IgnoreError();
  // The other ranks may find the last snapshot whole, and then write over the one before it.
  if (last_buffer_ >= 0) {
    SettleLast({.timeout = absl::Seconds(2)}).IgnoreError();
    last_buffer_ = -1;
  }
  v1::Contribution failure;
  failure.set_round(++count_);
  failure.set_flag(true);
  finished_.Contribute(failure);
}

absl::Status KeptSnapshots::Complete(const Begun& begun,
                                     const std::function<absl::Status()>& on_copied) {
  absl::Status status = copies_[begun.buffer].Complete();
  if (on_copied) status.Update(on_copied());
  if (status.ok())
    status = memory_->Publish(begun.buffer, begun.contribution.round(), begun.record);
  v1::Contribution contribution = begun.contribution;
  contribution.set_flag(!status.ok());
  finished_.Contribute(contribution);
  is_copying_ = false;
  return status;
}

bool KeptSnapshots::Overlaps(const PreparedSave& save, const SaveOptions& options) {
  return options.on_copied ||
         std::ranges::any_of(save.declaration.fragments,
                             [](const Fragment& one) { return one.view.memory.copy_later; });
}

absl::Status KeptSnapshots::Take(PreparedSave save, const SaveOptions& options) {
  const bool overlaps = Overlaps(save, options);
  TP_ASSIGN_OR_RETURN(const Begun begun, Begin(save, options.wait));
  if (!overlaps) return Complete(begun, nullptr);
  is_copying_ = true;
  background_ =
      std::jthread([this, begun, name = save.request.name(), on_copied = options.on_copied] {
        const absl::Status status = Complete(begun, on_copied);
        if (status.ok() || absl::IsAborted(status)) return;
        warn_(status.message(),
              absl::StrCat("the snapshot ", Quote(name), " is dropped: ", status.message()));
      });
  return absl::OkStatus();
}

absl::StatusOr<KeptSnapshots::Begun> KeptSnapshots::BeginForSave(PreparedSave& save,
                                                                 const WaitOptions& wait) {
  TP_ASSIGN_OR_RETURN(Begun begun, Begin(save, wait));
  saving_buffer_ = begun.buffer;
  is_copying_ = true;
  return begun;
}

void KeptSnapshots::NoteSaved(const absl::StatusOr<Info>& result) {
  if (result.ok()) {
    saves_.set_covered(saves_.reported_covers());
    saves_.set_sequence(result->sequence);
    saves_.clear_reported_attempt();
    memory_->Note(saves_);
  }
  saving_buffer_ = -1;
}

void KeptSnapshots::End(bool commit, const WaitOptions& wait) {
  background_ = {};
  // Another rank may still be copying what this one has finished.
  if (commit) SettleLast(wait).IgnoreError();
  keeper_.End(commit);
}

}  // namespace tiepoint
