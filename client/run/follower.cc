#include "client/run/follower.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/catalogue/line.h"
#include "tiepoint/client/run_client.h"

namespace tiepoint {

Follower::Follower(std::shared_ptr<RunBackend> run, int held, std::optional<v1::Manifest> after)
    : run_(std::move(run)),
      watch_(run_->Watch()),
      holds_(held > 0),
      hold_(run_, held),
      last_(std::move(after)) {
  hold_.MoveAfter(last_ ? last_->sequence() : 0);
}

absl::StatusOr<Info> Follower::Next(const WaitOptions& wait) {
  in_hand_.reset();
  TP_RETURN_IF_ERROR(Poll(*run_, *watch_, wait, [&] { return OpenNext(); }));
  return in_hand_->info();
}

absl::Status Follower::Look() {
  hold_.MoveAfter(last_ ? last_->sequence() : 0);
  TP_ASSIGN_OR_RETURN(const RunListing listing, run_->List(/*checks_files=*/false));
  const Listing coming = CommitsAfter(listing.checkpoints, last_.value_or(v1::Manifest()));
  WarnOfLosses(*run_, listing, last_ ? &*last_ : nullptr, coming);
  coming_.assign(coming.begin(), coming.end());
  WarnOfLateCopies(listing.checkpoints);
  return absl::OkStatus();
}

absl::StatusOr<bool> Follower::OpenNext() {
  for (bool has_looked = false;;) {
    if (coming_.empty() && !std::exchange(has_looked, true)) TP_RETURN_IF_ERROR(Look());
    if (coming_.empty()) return false;
    const v1::Checkpoint listed = coming_.front()->summary;
    hold_.MoveTo(listed);
    const absl::StatusOr<v1::Checkpoint> now =
        run_->Get({listed.name(), listed.manifest().id()}, /*with_state=*/false);
    // The listing is out of date.
    if (absl::IsNotFound(now.status()) || (now.ok() && now->abandoned())) {
      coming_.clear();
      continue;
    }
    auto reader = now.ok() ? run_->Open(*now, holds_, {}) : now.status();
    if (!reader.ok() && !absl::IsNotFound(reader.status()) && !absl::IsDataLoss(reader.status()))
      return reader.status();
    coming_.pop_front();
    last_ = listed.manifest();
    if (reader.ok()) {
      in_hand_ = *std::move(reader);
      return true;
    }
    run_->warn()(last_->id(), absl::StrCat("skipped a commit: ", reader.status().message()));
  }
}

void Follower::WarnOfLateCopies(const Listing& all) {
  std::set<std::string> ids;
  for (const auto& one : coming_) ids.insert(one->manifest().id());
  for (const auto& one : all) {
    const v1::Manifest& manifest = one->manifest();
    if (!ids.insert(manifest.id()).second || !one->summary.on_line() || !one->summary.copied() ||
        !last_ || !listed_ || listed_->contains(manifest.id()) || IsSameCommit(manifest, *last_)) {
      continue;
    }
    run_->warn()(manifest.id(), absl::StrCat("skipped ", Quote(one->summary.path()),
                                             ": it was copied in after one that is no older"));
  }
  listed_ = std::move(ids);
}

absl::StatusOr<Info> AwaitLatest(const std::shared_ptr<RunBackend>& run, const WaitOptions& wait) {
  std::optional<Info> latest;
  TP_RETURN_IF_ERROR(Poll(*run, *run->Watch(), wait, [&]() -> absl::StatusOr<bool> {
    TP_ASSIGN_OR_RETURN(latest, RunClient(run).Latest());
    return latest.has_value();
  }));
  return *std::move(latest);
}

}  // namespace tiepoint
