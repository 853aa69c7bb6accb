#include "store/commit.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/util/time_util.h"
#include "shard/errors.h"
#include "shard/status_macros.h"
#include "shard/status_proto.h"
#include "shard/text.h"
#include "store/commit_protocol.h"
#include "store/manifest.h"
#include "store/names.h"
#include "store/retention.h"

namespace tiepoint {
namespace {

bool HasObjects(const Catalogue& run) { return run.storage().bucket() != nullptr; }

absl::StatusOr<std::set<int64_t>> ListClaims(const Catalogue& run) {
  TP_ASSIGN_OR_RETURN(const auto names, run.storage().List(run.Path(kClaimFolder)));
  std::set<int64_t> claims;
  for (const std::string& name : names) {
    if (int64_t number = 0; absl::SimpleAtoi(name, &number)) claims.insert(number);
  }
  return claims;
}

absl::StatusOr<int64_t> ClaimSequence(const Catalogue& run) {
  TP_ASSIGN_OR_RETURN(const std::vector<Listed> listed, run.List());
  int64_t number = listed.empty() ? 0 : listed.back().summary.manifest().sequence();
  const auto claim_path = [&](int64_t n) { return run.Path(kClaimFolder, absl::StrCat(n)); };
  TP_ASSIGN_OR_RETURN(std::set<int64_t> claims, ListClaims(run));
  for (bool won = false; !won;) {
    number = std::max(number, claims.empty() ? 0 : *claims.rbegin()) + 1;
    // It needs no sync: if a power cut loses it, the manifest that it went into still counts.
    const absl::Status created = run.storage().Mark(claim_path(number));
    if (!absl::IsAlreadyExists(created)) TP_RETURN_IF_ERROR(created);
    // Old claims are removed, so creating one proves nothing unless it is still the highest.
    TP_ASSIGN_OR_RETURN(claims, ListClaims(run));
    won = created.ok() && claims.upper_bound(number) == claims.end();
  }
  for (const int64_t claim : claims) {
    if (claim < number) run.storage().Remove(claim_path(claim)).IgnoreError();
  }
  return number;
}

absl::Status Unlist(const Catalogue& run, const Listed& checkpoint, Removal removal) {
  const std::string fingerprint = FingerprintOf(checkpoint.summary.manifest().id());
  TP_RETURN_IF_ERROR(CheckMayGo(run, checkpoint, fingerprint, removal));
  return (HasObjects(run) ? objects::Unlist : folder::Unlist)(run, checkpoint, removal);
}

// In a folder, a commit is listed before it is durable, and is undone if its sync fails. Until its
// attempt has ended, it must not stand in for another checkpoint.
absl::StatusOr<std::vector<Listed>> ListSettled(const Catalogue& run) {
  TP_ASSIGN_OR_RETURN(std::vector<Listed> listed, run.List());
  if (HasObjects(run)) return listed;
  TP_ASSIGN_OR_RETURN(const auto leases, run.storage().List(run.Path(kLeaseFolder)));
  std::set<std::string> live;
  for (const std::string& id : leases) {
    TP_ASSIGN_OR_RETURN(const bool leased, run.storage().IsLeased(run.Path(kLeaseFolder, id)));
    if (leased) live.insert(id);
  }
  // The attempt may have undone its commit and ended since the first look.
  TP_ASSIGN_OR_RETURN(const std::vector<Listed> again, run.List());
  std::set<std::string> still_there;
  for (const Listed& checkpoint : again) {
    if (checkpoint.IsOriginal()) still_there.insert(checkpoint.summary.manifest().id());
  }
  std::erase_if(listed, [&](const Listed& checkpoint) {
    const std::string& id = checkpoint.summary.manifest().id();
    return live.contains(id) || !still_there.contains(id);
  });
  // Or it may have died before its sync.
  TP_RETURN_IF_ERROR(run.storage().SyncDirectory(run.Path("")));
  return listed;
}

}  // namespace

Attempt::Attempt(Catalogue run, std::string name)
    : run_(std::move(run)), storage_(run_.storage()), name_(std::move(name)), id_(RandomId()) {}

absl::StatusOr<std::unique_ptr<Attempt>> Attempt::Begin(const Catalogue& run, std::string name,
                                                        bool overwrite, const FilePlan& plan) {
  TP_RETURN_IF_ERROR(CheckName("checkpoint", name));
  return (HasObjects(run) ? objects::Begin : folder::Begin)(run, std::move(name), overwrite, plan);
}

absl::StatusOr<std::string> Attempt::Stamp(v1::Manifest& manifest) const {
  TP_ASSIGN_OR_RETURN(const int64_t sequence, ClaimSequence(run_));
  manifest.set_sequence(sequence);
  manifest.set_id(id_);
  manifest.set_name(name_);
  *manifest.mutable_time() = google::protobuf::util::TimeUtil::GetCurrentTime();
  return EncodeManifest(manifest);
}

v1::Checkpoint Attempt::Summarise(v1::Manifest manifest) const {
  v1::Checkpoint summary;
  summary.set_name(name_);
  summary.set_path(storage_.Locate(run_.Path(name_)));
  *summary.mutable_manifest() = std::move(manifest);
  return summary;
}

absl::Status Attempt::NameTaken(std::string_view advice) const {
  return absl::AlreadyExistsError(
      absl::StrCat(Quote(storage_.Locate(run_.Path(name_))), " exists; ", advice));
}

absl::StatusOr<std::optional<v1::Checkpoint>> Recall(const Catalogue& run, std::string_view name,
                                                     std::string_view attempt) {
  TP_RETURN_IF_ERROR(CheckName("checkpoint", name));
  TP_RETURN_IF_ERROR(CheckName("attempt", attempt));
  TP_RETURN_IF_ERROR(HasObjects(run) ? objects::Fence(run, name, attempt)
                                     : folder::Fence(run, attempt));
  TP_ASSIGN_OR_RETURN(std::optional<Listed> found, run.Find(name));
  if (!found) return std::nullopt;
  TP_RETURN_IF_ERROR(FromProto(found->summary.damage()));
  if (found->summary.manifest().id() != attempt) return std::nullopt;
  return std::move(found->summary);
}

absl::Status WritePin(const Catalogue& run, const Listed& checkpoint, bool pinned) {
  Storage& storage = run.storage();
  if (!pinned && !checkpoint.summary.pinned()) return absl::OkStatus();
  const std::string pin = run.Path(kPinFolder, checkpoint.summary.name());
  TP_RETURN_IF_ERROR(storage.MakeDirectories(run.Path(kPinFolder)));
  const absl::Status changed = pinned ? storage.Mark(pin) : storage.Remove(pin);
  if (!absl::IsAlreadyExists(changed)) TP_RETURN_IF_ERROR(changed);
  return storage.SyncDirectory(run.Path(kPinFolder));
}

absl::Status SetPinned(const Catalogue& run, std::string_view name, bool pinned) {
  TP_ASSIGN_OR_RETURN(const Listed checkpoint, run.Get(name));
  const std::string& own_name = checkpoint.summary.name();
  if (HasObjects(run)) return objects::SetPinned(run, own_name, pinned);
  // Pinning writes the pin and then looks for the checkpoint; unlisting moves the checkpoint and
  // then looks for the pin. So when the two race, one of them notices, without a lock.
  TP_RETURN_IF_ERROR(WritePin(run, checkpoint, pinned));
  const absl::Status found = run.Get(own_name).status();
  if (absl::IsNotFound(found)) run.storage().Remove(run.Path(kPinFolder, own_name)).IgnoreError();
  return found;
}

absl::Status CheckMayGo(const Catalogue& run, const Listed& found, std::string_view wanted,
                        Removal removal) {
  const std::string& id = found.summary.manifest().id();
  const std::string label = absl::StrCat("checkpoint ", Quote(found.summary.name()));
  if (found.summary.pinned()) return PinnedError(found.summary.name());
  if (FingerprintOf(id) != wanted) return absl::AbortedError(label + " has just been replaced");
  if (removal == Removal::kDelete) return absl::OkStatus();
  TP_ASSIGN_OR_RETURN(const bool held, run.IsHeld(id));
  return held ? absl::AbortedError(label + " is being loaded") : absl::OkStatus();
}

absl::Status Delete(const Catalogue& run, std::string_view name) {
  TP_ASSIGN_OR_RETURN(const Listed checkpoint, run.Get(name));
  const absl::Status unlisted = Unlist(run, checkpoint, Removal::kDelete);
  // It only seems to have been replaced if the first look failed and the second did not.
  const absl::Status damage = FromProto(checkpoint.summary.damage());
  if (absl::IsAborted(unlisted) && KindOf(damage) == ErrorKind::kStorage) return damage;
  TP_RETURN_IF_ERROR(unlisted);
  return EmptyTrash(run);
}

absl::Status Prune(const Catalogue& run, const v1::Retention& retention) {
  if (!HasRule(retention)) return absl::OkStatus();
  TP_ASSIGN_OR_RETURN(const std::vector<Listed> listed, ListSettled(run));
  TP_ASSIGN_OR_RETURN(const std::vector<const Listed*> expired, FindExpired(listed, retention));
  absl::Status status;
  for (const Listed* checkpoint : expired) {
    const absl::Status unlisted = Unlist(run, *checkpoint, Removal::kPrune);
    // What is in use goes after a later save, and another process may be pruning too.
    if (!absl::IsAborted(unlisted) && !absl::IsNotFound(unlisted)) status.Update(unlisted);
  }
  return status;
}

absl::Status ClearDeadAttempts(const Catalogue& run) {
  return (HasObjects(run) ? objects::ClearDead : folder::ClearDead)(run);
}

absl::Status EmptyTrash(const Catalogue& run) {
  if (HasObjects(run)) return absl::OkStatus();
  TP_ASSIGN_OR_RETURN(const auto names, run.storage().List(run.Path(kTrashFolder)));
  if (names.empty()) return absl::OkStatus();
  // Otherwise a power cut could put a folder back where it came from, with some of its files.
  TP_RETURN_IF_ERROR(run.storage().SyncDirectory(run.Path(kTrashFolder)));
  absl::Status status;
  for (const std::string& name : names) {
    status.Update(run.storage().Remove(run.Path(kTrashFolder, name)));
  }
  return status;
}

}  // namespace tiepoint
