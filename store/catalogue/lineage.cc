#include "store/catalogue/lineage.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "store/names.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

// Far from an overflow.
constexpr int64_t kMaxSequence = int64_t{1} << 56;

// A rollback is an empty file whose name says it all, so it cannot be half written, and one listing
// reads them all.
std::string FileNameOf(const v1::Rollback& rollback) {
  return absl::StrCat(rollback.sequence(), "-", rollback.term(), "-", rollback.line(), "-",
                      rollback.target_line(), "-", rollback.target_sequence());
}

std::optional<v1::Rollback> ParseRollback(std::string_view name) {
  const std::vector<std::string_view> words = absl::StrSplit(name, '-');
  int64_t sequence = 0;
  int64_t term = 0;
  int64_t target = 0;
  if (!CheckName("", name).ok() || words.size() != 5 || !absl::SimpleAtoi(words[0], &sequence) ||
      !absl::SimpleAtoi(words[1], &term) || !absl::SimpleAtoi(words[4], &target) ||
      sequence > kMaxSequence || term > kMaxSequence) {
    return std::nullopt;
  }
  v1::Rollback rollback;
  rollback.set_sequence(sequence);
  rollback.set_term(term);
  rollback.set_line(words[2]);
  rollback.set_target_line(words[3]);
  rollback.set_target_sequence(target);
  return rollback;
}

}  // namespace

absl::StatusOr<Lineage> Lineage::Read(Storage& storage, const std::string& run) {
  Lineage lineage(storage, run);
  TP_ASSIGN_OR_RETURN(lineage.ids_, storage.List(JoinPath(run, kRunIdFolder)));
  std::erase_if(lineage.ids_, [](const std::string& id) { return !CheckName("", id).ok(); });
  TP_ASSIGN_OR_RETURN(const std::set<int64_t> claims, lineage.ListClaims());
  if (!claims.empty()) lineage.last_sequence_ = *claims.rbegin();
  TP_ASSIGN_OR_RETURN(const auto names, storage.List(JoinPath(run, kRollbackFolder)));
  for (const std::string& name : names) {
    if (std::optional<v1::Rollback> rollback = ParseRollback(name)) {
      // Count the rollback's own sequence number, as a power cut may have lost the claim on it.
      if (lineage.IsOwnLine(rollback->line()))
        lineage.last_sequence_ = std::max(lineage.last_sequence_, rollback->sequence());
      lineage.rollbacks_.push_back(*std::move(rollback));
    }
  }
  std::ranges::sort(lineage.rollbacks_, {}, &v1::Rollback::sequence);
  return lineage;
}

bool Lineage::Includes(const Listed& checkpoint) const {
  const std::string& id = checkpoint.summary.manifest().run_id();
  if (!id.empty()) return std::ranges::binary_search(ids_, id);
  // In a run that has never committed, every checkpoint is a copy. One without an id must not pass
  // for the run's own there, as the copies with an id may be newer.
  return checkpoint.HasSavedName() && (last_sequence_ > 0 || !ids_.empty());
}

bool Lineage::IsOwnLine(std::string_view line) const {
  return std::ranges::count(ids_, line, FingerprintOf) > 0;
}

bool Lineage::HasUnmarkedCommitAfter(int64_t sequence) const {
  return ids_.empty() && last_sequence_ > sequence;
}

absl::Status Lineage::MarkDurably(std::string_view folder, const std::string& name) const {
  const std::string path = JoinPath(run_, folder);
  TP_RETURN_IF_ERROR(storage_->MakeDirectories(path));
  absl::Status status = storage_->Mark(JoinPath(path, name));
  // If it exists, a first try has worked and lost its answer.
  if (status.ok() || absl::IsAlreadyExists(status)) status = storage_->SyncDirectory(path);
  if (status.ok()) return status;
  // Remove the file, since whoever saw it would take it for durable.
  if (storage_->Remove(JoinPath(path, name)).ok() && storage_->SyncDirectory(path).ok())
    return status;
  return folder == kRunIdFolder
             ? status
             : OutcomeUnknownError(
                   absl::StrCat("the rollback may or may not have been made; list the run to see: ",
                                status.message()));
}

absl::Status Lineage::Record(const v1::Rollback& rollback) const {
  const std::string name = FileNameOf(rollback);
  if (!ParseRollback(name)) return absl::InvalidArgumentError("the rollback is malformed");
  return MarkDurably(kRollbackFolder, name);
}

absl::StatusOr<std::string> Lineage::TakeRunId() const {
  if (!ids_.empty()) return ids_.front();
  std::string id = RandomId();
  TP_RETURN_IF_ERROR(MarkDurably(kRunIdFolder, id));
  return id;
}

absl::StatusOr<std::set<int64_t>> Lineage::ListClaims() const {
  TP_ASSIGN_OR_RETURN(const auto names, storage_->List(JoinPath(run_, kClaimFolder)));
  std::set<int64_t> claims;
  for (const std::string& name : names) {
    if (int64_t number = 0; absl::SimpleAtoi(name, &number)) claims.insert(number);
  }
  return claims;
}

absl::StatusOr<int64_t> Lineage::ClaimSequence(const Listing& present) const {
  const auto path_of = [&](int64_t number) {
    return JoinPath(JoinPath(run_, kClaimFolder), absl::StrCat(number));
  };
  int64_t number = last_sequence_;
  for (const auto& one : present) number = std::max(number, one->manifest().sequence());
  std::set<int64_t> claims;
  for (bool won = false; !won;) {
    number = std::max(number, claims.empty() ? 0 : *claims.rbegin()) + 1;
    // It needs no sync: if a power cut loses it, the manifest that it went into still counts.
    const absl::Status created = storage_->Mark(path_of(number));
    if (!absl::IsAlreadyExists(created)) TP_RETURN_IF_ERROR(created);
    // Old claims are removed, so creating one proves nothing unless it is still the highest.
    TP_ASSIGN_OR_RETURN(claims, ListClaims());
    won = created.ok() && claims.upper_bound(number) == claims.end();
  }
  for (const int64_t claim : claims) {
    if (claim < number) storage_->Remove(path_of(claim)).IgnoreError();
  }
  return number;
}

}  // namespace tiepoint
