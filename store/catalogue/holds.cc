#include "store/catalogue/holds.h"

#include <algorithm>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "store/names.h"

namespace tiepoint {
namespace {

// A lease is named for the fingerprint of an id, or follow-AFTER-COUNT-, and then a random id.
constexpr std::string_view kFollower = "follow";

std::unique_ptr<Lease> Take(const Catalogue& run, const std::string& held) {
  Storage& storage = run.storage();
  // A reader leaves no trace in a folder that nobody saves to.
  if (!storage.Exists(run.Path(kPrivateFolder)).value_or(false) ||
      !storage.MakeDirectories(run.Path(kReaderFolder)).ok()) {
    return nullptr;
  }
  return storage.TakeLease(run.Path(kReaderFolder, held + RandomId())).value_or(nullptr);
}

absl::StatusOr<bool> Covers(const Catalogue& run, std::string_view lease,
                            const v1::Manifest& manifest) {
  const std::vector<std::string_view> words = absl::StrSplit(lease, '-');
  int64_t after = 0;
  int count = 0;
  if (words.size() < 3 || words[0] != kFollower || !absl::SimpleAtoi(words[1], &after) ||
      !absl::SimpleAtoi(words[2], &count)) {
    const auto is_for = [&](std::string_view id) { return lease.starts_with(FingerprintOf(id)); };
    // Somebody may have opened it just before it was stripped or amended. A copy's last id is that
    // of its source.
    const bool is_revised = manifest.has_stripped() || !manifest.has_copy();
    return is_for(manifest.id()) || (is_revised && !manifest.earlier_ids().empty() &&
                                     is_for(*manifest.earlier_ids().rbegin()));
  }
  if (manifest.sequence() <= after) return false;
  TP_ASSIGN_OR_RETURN(const Catalogue::Scanned scanned, run.Scan());
  return std::ranges::count_if(scanned.checkpoints, [&](const auto& other) {
           const int64_t sequence = other->manifest().sequence();
           return other->summary.on_line() && other->HasSavedName() && sequence > after &&
                  sequence < manifest.sequence();
         }) < count;
}

}  // namespace

std::unique_ptr<Lease> Hold(const Catalogue& run, std::string_view id,
                            std::string_view stored_name) {
  if (CheckName("", stored_name).ok()) {
    if (auto other = run.storage().AroundTargetOf(run.Path(stored_name)))
      return Take(Catalogue(std::move(other), ""), FingerprintOf(id));
  }
  return Take(run, FingerprintOf(id));
}

std::unique_ptr<Lease> HoldAfter(const Catalogue& run, int64_t after, int count) {
  return Take(run, absl::StrCat(kFollower, "-", after, "-", count, "-"));
}

absl::StatusOr<std::unique_ptr<Lease>> HoldAs(const Catalogue& run, std::string_view id,
                                              std::string_view holder) {
  TP_RETURN_IF_ERROR(run.storage().MakeDirectories(run.Path(kReaderFolder)));
  return run.storage().TakeLease(run.Path(kReaderFolder, absl::StrCat(FingerprintOf(id), holder)));
}

absl::StatusOr<bool> IsHeld(const Catalogue& run, const v1::Manifest& manifest,
                            std::string_view holder) {
  constexpr int kMostLooks = 64;
  Storage& storage = run.storage();
  std::set<std::string> seen;
  // A follower may swap its lease for another at any time, so look until nothing is new.
  for (int look = 0; look < kMostLooks; ++look) {
    TP_ASSIGN_OR_RETURN(const auto leases, storage.List(run.Path(kReaderFolder)));
    bool may_have_moved = false;
    for (const std::string& lease : leases) {
      if (!seen.insert(lease).second || (!holder.empty() && lease.ends_with(holder))) continue;
      const std::string path = run.Path(kReaderFolder, lease);
      TP_ASSIGN_OR_RETURN(const bool live, storage.IsLeased(path));
      may_have_moved |= lease.starts_with(kFollower);
      if (!live) {
        storage.Remove(path).IgnoreError();
        continue;
      }
      TP_ASSIGN_OR_RETURN(const bool covers, Covers(run, lease, manifest));
      if (covers) return true;
    }
    if (!may_have_moved) return false;
  }
  return true;
}

}  // namespace tiepoint
