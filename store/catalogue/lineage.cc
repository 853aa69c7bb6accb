#include "store/catalogue/lineage.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "google/protobuf/util/time_util.h"
#include "store/names.h"

namespace tiepoint {
namespace {

// Equal for checkpoints whose sequence numbers can be compared.
std::string_view LineOf(const Listed& checkpoint) {
  const v1::Manifest& manifest = checkpoint.summary.manifest();
  return !manifest.run_id().empty() || checkpoint.HasSavedName() ? manifest.run_id()
                                                                 : manifest.id();
}

}  // namespace

absl::StatusOr<Lineage> Lineage::Read(Storage& storage, const std::string& run) {
  Lineage lineage(storage, run);
  TP_ASSIGN_OR_RETURN(lineage.ids_, storage.List(JoinPath(run, kRunIdFolder)));
  std::erase_if(lineage.ids_, [](const std::string& id) { return !CheckName("", id).ok(); });
  TP_ASSIGN_OR_RETURN(const std::set<int64_t> claims, lineage.ListClaims());
  if (!claims.empty()) lineage.highest_claim_ = *claims.rbegin();
  return lineage;
}

bool Lineage::Includes(const Listed& checkpoint) const {
  const std::string& id = checkpoint.summary.manifest().run_id();
  if (!id.empty()) return std::ranges::binary_search(ids_, id);
  // Where nothing was ever committed, all are copies, and those with an id may be the newer.
  return checkpoint.HasSavedName() && (highest_claim_ > 0 || !ids_.empty());
}

bool Lineage::IsCopy(const Listed& checkpoint) const {
  return checkpoint.linked || (checkpoint.summary.has_manifest() &&
                               !(checkpoint.HasSavedName() && Includes(checkpoint)));
}

bool Lineage::HasUnmarkedCommitAfter(int64_t sequence) const {
  return ids_.empty() && highest_claim_ > sequence;
}

std::vector<Lineage::Position> Lineage::PositionsOf(const Listing& listing) const {
  std::map<std::string_view, int64_t> last_times;
  for (const auto& checkpoint : listing) {
    if (Includes(*checkpoint)) continue;
    int64_t& last = last_times[LineOf(*checkpoint)];
    last = std::max(last, google::protobuf::util::TimeUtil::TimestampToMicroseconds(
                              checkpoint->summary.manifest().time()));
  }
  std::vector<Position> positions;
  positions.reserve(listing.size());
  for (const auto& checkpoint : listing) {
    const int64_t sequence = checkpoint->summary.manifest().sequence();
    const bool is_original = checkpoint->HasSavedName() && !checkpoint->linked;
    if (!checkpoint->summary.has_manifest()) {
      positions.emplace_back(0, 0, 0, false);
    } else if (Includes(*checkpoint)) {
      positions.emplace_back(2, 0, sequence, is_original);
    } else {
      positions.emplace_back(1, last_times[LineOf(*checkpoint)], sequence, is_original);
    }
  }
  return positions;
}

absl::StatusOr<std::string> Lineage::TakeRunId() const {
  if (!ids_.empty()) return ids_.front();
  const std::string folder = JoinPath(run_, kRunIdFolder);
  std::string id = RandomId();
  TP_RETURN_IF_ERROR(storage_->MakeDirectories(folder));
  // Nobody else has this id, so if it exists, a first try has worked and lost its answer.
  const absl::Status marked = storage_->Mark(JoinPath(folder, id));
  if (!absl::IsAlreadyExists(marked)) TP_RETURN_IF_ERROR(marked);
  const absl::Status synced = storage_->SyncDirectory(folder);
  if (synced.ok()) return id;
  // The next commit would take it for durable.
  storage_->Remove(JoinPath(folder, id)).IgnoreError();
  return synced;
}

absl::StatusOr<std::set<int64_t>> Lineage::ListClaims() const {
  TP_ASSIGN_OR_RETURN(const auto names, storage_->List(JoinPath(run_, kClaimFolder)));
  std::set<int64_t> claims;
  for (const std::string& name : names) {
    if (int64_t number = 0; absl::SimpleAtoi(name, &number)) claims.insert(number);
  }
  return claims;
}

absl::StatusOr<int64_t> Lineage::ClaimSequence(int64_t floor) const {
  const auto path_of = [&](int64_t number) {
    return JoinPath(JoinPath(run_, kClaimFolder), absl::StrCat(number));
  };
  int64_t number = std::max(floor, highest_claim_);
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
