#include "copy/mirror.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "copy/copy.h"
#include "google/protobuf/util/time_util.h"
#include "rpc/status.h"
#include "store/catalogue/line.h"
#include "store/catalogue/retention.h"
#include "store/names.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

// The one in hand and two more. A slow mirror must not fill the trainer's disk.
constexpr int kHeld = 3;
constexpr int kMostDisturbances = 5;

// Equal for a commit and its copies, whatever has been amended.
using CommitKey = std::tuple<std::string, int64_t, int64_t>;

CommitKey KeyOf(const Listed& one) {
  return {RunIdOfCopy(one.manifest(), one.summary.path()), one.manifest().sequence(),
          google::protobuf::util::TimeUtil::TimestampToNanoseconds(one.manifest().time())};
}

bool IsOutdated(const Listed& copy, const v1::Manifest& source) {
  // A copy that was itself amended or stripped is not touched.
  return !source.earlier_ids().empty() && !copy.Is(source.id()) &&
         !std::ranges::equal(source.files(), copy.manifest().files(), {}, &v1::StoredFile::checksum,
                             &v1::StoredFile::checksum);
}

// Leaves those of `missing` that `retention` would keep beside `copies`.
void DropExpired(Listing& missing, const Listing& copies, const v1::Retention& retention) {
  Listing all;
  for (const auto& one : missing) {
    const auto copy = std::make_shared<Listed>(*one);
    copy->summary.clear_pinned();
    all.push_back(copy);
  }
  std::set<std::string> runs;
  for (const auto& one : missing) runs.insert(std::get<0>(KeyOf(*one)));
  std::ranges::copy_if(copies, std::back_inserter(all), [&](const auto& one) {
    return one->summary.origin() == v1::ORIGIN_MIRRORED && runs.contains(one->manifest().run_id());
  });
  std::ranges::stable_sort(all, {}, [](const auto& one) { return one->manifest().sequence(); });
  std::set<std::string> expired;
  for (const auto& one : FindExpired(all, retention).value_or(Listing()))
    expired.insert(one->manifest().id());
  std::erase_if(missing, [&](const auto& one) { return expired.contains(one->manifest().id()); });
}

}  // namespace

absl::StatusOr<std::unique_ptr<Mirror>> Mirror::Between(const std::string& source,
                                                        const std::string& target,
                                                        const ConnectOptions& connect,
                                                        const v1::Retention& retention) {
  TP_RETURN_IF_ERROR(CheckRetention(retention));
  TP_ASSIGN_OR_RETURN(auto from, MakeBackend(source, connect));
  TP_ASSIGN_OR_RETURN(auto to, MakeBackend(target, connect));
  const RetryScope retries({.timeout = connect.timeout});
  TP_ASSIGN_OR_RETURN(const RunListing sources, from->List(/*checks_files=*/false));
  TP_ASSIGN_OR_RETURN(const RunListing copies, to->List(/*checks_files=*/false));
  if (source == target ||
      (!sources.checkpoints.empty() && !copies.checkpoints.empty() &&
       sources.checkpoints[0]->summary.path() == copies.checkpoints[0]->summary.path())) {
    return absl::InvalidArgumentError("a run cannot be its own mirror");
  }
  std::unique_ptr<Mirror> mirror(
      new Mirror(std::move(from), std::move(to), target, connect, retention));
  std::set<std::string> runs;
  for (const auto& one : sources.checkpoints) runs.insert(std::get<0>(KeyOf(*one)));
  for (const auto& copy : copies.checkpoints) {
    if (copy->summary.origin() == v1::ORIGIN_MIRRORED && runs.contains(copy->manifest().run_id()))
      mirror->last_ = copy->manifest();
  }
  mirror->hold_.MoveAfter(mirror->last_ ? mirror->last_->sequence() : 0);
  return mirror;
}

Mirror::Mirror(std::shared_ptr<RunBackend> from, std::shared_ptr<RunBackend> to, std::string target,
               ConnectOptions connect, v1::Retention retention)
    : from_(std::move(from)),
      to_(std::move(to)),
      target_(std::move(target)),
      connect_(std::move(connect)),
      retention_(std::move(retention)),
      watch_(from_->Watch()),
      hold_(from_, kHeld) {}

absl::StatusOr<Info> Mirror::CopyNext(const WaitOptions& wait, const Progress& progress) {
  std::optional<Info> copy;
  TP_RETURN_IF_ERROR(Poll(*from_, *watch_, wait, [&]() -> absl::StatusOr<bool> {
    TP_ASSIGN_OR_RETURN(copy, TryNext(progress));
    return copy.has_value();
  }));
  return *std::move(copy);
}

absl::StatusOr<RunListing> Mirror::ListTargetAfterRollbacks(const RunListing& source) {
  TP_ASSIGN_OR_RETURN(RunListing target, to_->List(/*checks_files=*/false));
  std::set<std::string> recorded;
  for (const v1::Rollback& one : target.rollbacks) recorded.insert(one.SerializeAsString());
  bool any = false;
  for (const v1::Rollback& one : source.rollbacks) {
    if (recorded.contains(one.SerializeAsString())) continue;
    TP_RETURN_IF_ERROR(to_->CopyRollback(one));
    any = true;
    // After a rollback, commits that the mirror has pruned may be wanted again.
    done_.clear();
  }
  return any ? to_->List(/*checks_files=*/false) : std::move(target);
}

absl::Status Mirror::Compare() {
  hold_.MoveAfter(last_ ? last_->sequence() : 0);
  TP_ASSIGN_OR_RETURN(const RunListing source, from_->List(/*checks_files=*/false));
  std::string state = absl::StrCat(source.rollbacks.size());
  for (const auto& one : source.checkpoints)
    absl::StrAppend(&state, one->manifest().id(), one->summary.name());
  if (state == compared_) return absl::OkStatus();

  TP_ASSIGN_OR_RETURN(const RunListing target, ListTargetAfterRollbacks(source));
  std::multimap<CommitKey, const Listed*> copies;
  for (const auto& one : target.checkpoints) copies.emplace(KeyOf(*one), one.get());
  Listing missing;
  outdated_.clear();
  to_strip_.clear();
  // After a rollback, that may be one whose copy has been stripped.
  const Listed* resumed = Latest(source.checkpoints, /*with_state=*/true);
  for (const auto& one : source.checkpoints) {
    const std::string& id = one->manifest().id();
    if (!one->summary.on_line() || done_.contains(id)) continue;
    // Somebody's copy under another name is no part of the mirror.
    const Listed* copy = nullptr;
    for (auto [at, end] = copies.equal_range(KeyOf(*one)); at != end; ++at) {
      if (at->second->HasSavedName() || at->second->summary.name() == one->summary.name())
        copy = at->second;
    }
    if (copy == nullptr) missing.push_back(one);
    if (copy == nullptr) continue;
    const bool is_own = copy->summary.origin() == v1::ORIGIN_MIRRORED && !copy->summary.pinned();
    if (one->manifest().has_stripped() && !copy->manifest().has_stripped()) {
      // A mirror with a keep_state of its own follows only that.
      if (is_own && retention_.keep_state() == 0) to_strip_.push_back(copy->summary);
    } else if (IsOutdated(*copy, one->manifest()) ||
               (is_own && one.get() == resumed && copy->manifest().has_stripped())) {
      outdated_[id] = copy->summary;
    }
  }
  if (HasRule(retention_)) DropExpired(missing, target.checkpoints, retention_);
  WarnOfLosses(*from_, source, last_ ? &*last_ : nullptr,
               HasRule(retention_) ? Listing() : missing);
  std::ranges::copy_if(source.checkpoints, std::back_inserter(due_),
                       [&](const auto& one) { return outdated_.contains(one->manifest().id()); });
  due_.insert(due_.end(), missing.begin(), missing.end());
  compared_ = due_.empty() && to_strip_.empty() ? state : "";
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Info>> Mirror::TryNext(const Progress& progress) {
  for (bool has_compared = false;;) {
    if (due_.empty() && !std::exchange(has_compared, true)) TP_RETURN_IF_ERROR(Compare());
    // Only once the newer commits are there, so the mirror always has one to resume from.
    if (due_.empty()) return StripNext(progress);
    const v1::Checkpoint next = due_.front()->summary;
    const bool is_new = !last_ || next.manifest().sequence() > last_->sequence() ||
                        next.manifest().time() > last_->time();
    if (is_new) hold_.MoveTo(next);
    absl::StatusOr<Info> copy = CopyOne(next, progress);
    const absl::Status& status = copy.status();
    const bool is_plain = KindOf(status) == ErrorKind::kNone;
    // It has been amended, replaced, pruned or abandoned meanwhile, or the copy may have been made.
    const bool is_disturbed = KindOf(status) == ErrorKind::kOutcomeUnknown ||
                              (is_plain && (absl::IsNotFound(status) || absl::IsAborted(status)));
    if (!copy.ok() && !(is_plain && absl::IsDataLoss(status)) &&
        (!is_disturbed || ++disturbances_ < kMostDisturbances)) {
      due_.clear();
      if (is_disturbed) continue;
      return status;
    }
    disturbances_ = 0;
    due_.pop_front();
    done_.insert(next.manifest().id());
    if (is_new) last_ = next.manifest();
    if (copy.ok()) return *std::move(copy);
    to_->warn()(next.manifest().id(), absl::StrCat("skipped a commit: ", status.message()));
    // Compare again: retention may now keep a commit that the skipped one would have pushed out.
    has_compared = false;
  }
}

absl::StatusOr<std::optional<Info>> Mirror::StripNext(const Progress& progress) {
  while (!to_strip_.empty()) {
    const v1::Checkpoint copy = std::move(to_strip_.front());
    to_strip_.pop_front();
    const absl::StatusOr<v1::Checkpoint> stripped =
        to_->Strip({copy.name(), copy.manifest().id()}, {}, progress);
    if (stripped.ok()) return ToInfo(*stripped);
    const absl::Status& status = stripped.status();
    if (absl::IsCancelled(status) || IsConnectionLost(status)) return status;
    // The next comparison tries again. Until then the copy only takes more room.
    to_->warn()(copy.manifest().id(),
                absl::StrCat("a copy is not stripped yet: ", status.message()));
  }
  return std::nullopt;
}

absl::StatusOr<Info> Mirror::CopyOne(const v1::Checkpoint& commit, const Progress& progress) {
  const std::string& id = commit.manifest().id();
  TP_ASSIGN_OR_RETURN(const v1::Checkpoint now,
                      from_->Get({commit.name(), id}, /*with_state=*/false));
  if (now.abandoned() || now.manifest().id() != id)
    return absl::AbortedError("it has been abandoned or amended");
  TP_ASSIGN_OR_RETURN(auto reader, from_->Open(now, /*holds=*/true, {}));
  const Checkpoint source(std::move(reader));
  v1::Save request = CopyRequestFor(source, now.name());
  *request.mutable_retention() = retention_;
  v1::Manifest& manifest = *request.mutable_copy_of();
  manifest.mutable_copy()->set_mirrored(true);
  if (!Listed{.summary = now}.HasSavedName()) manifest.set_name(now.name());
  const auto copy = [&] { return Copy(source, target_, request, connect_, progress); };

  if (const auto outdated = outdated_.find(id); outdated != outdated_.end()) {
    request.set_name(outdated->second.name());
    request.set_supersedes(outdated->second.manifest().id());
    manifest.set_name(outdated->second.manifest().name());
    return copy();
  }
  const absl::StatusOr<v1::Checkpoint> found = to_->Get(now.name(), /*with_state=*/false);
  if (IsConnectionLost(found.status())) return found.status();
  const Listed there{.summary = found.value_or(v1::Checkpoint())};
  const bool is_of_source = there.manifest().run_id() == manifest.run_id();
  if (there.summary.origin() == v1::ORIGIN_MIRRORED && !is_of_source) {
    return absl::AlreadyExistsError(absl::StrCat(
        Quote(there.summary.path()),
        " is the copy of another run's checkpoint; give each run a mirror of its own"));
  }
  // The source's checkpoint of this name has been overwritten. Only a copy of the earlier one may
  // be replaced.
  request.set_overwrite(is_of_source && there.summary.copied() && there.HasSavedName() &&
                        !there.summary.pinned() &&
                        there.manifest().sequence() < manifest.sequence());
  absl::StatusOr<Info> made = copy();
  if (!absl::IsAlreadyExists(made.status())) return made;

  // An error would end the backup of all later commits too.
  request.set_name(NumberedName(manifest.name(), manifest.sequence()));
  request.set_overwrite(false);
  TP_ASSIGN_OR_RETURN(Info beside, copy());
  to_->warn()(beside.path,
              absl::StrCat("what has the name ", Quote(now.name()), " in the mirror ",
                           there.summary.pinned() ? "is pinned" : "cannot be overwritten",
                           ", so the new copy is ", Quote(beside.path)));
  return beside;
}

}  // namespace tiepoint
