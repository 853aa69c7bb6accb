#include "store/catalogue/scan_cache.h"

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <utility>

namespace tiepoint {
namespace {

bool IsSameSave(const Listed& a, const Listed& b) {
  return &a == &b || a.summary.manifest().id() == b.summary.manifest().id();
}

}  // namespace

Listing ScanCache::Recall(std::span<const Subfolder> subfolders) const {
  Listing known(subfolders.size());
  const absl::MutexLock lock(mutex_);
  for (size_t i = 0; i < subfolders.size(); ++i) {
    const auto found = by_name_.find(subfolders[i].name);
    if (found != by_name_.end() && !subfolders[i].version.empty() &&
        found->second.version == subfolders[i].version) {
      known[i] = found->second.checkpoint;
    }
  }
  return known;
}

void ScanCache::Remember(std::span<const Subfolder> subfolders, const Listing& found) {
  const absl::MutexLock lock(mutex_);
  for (size_t i = 0; i < subfolders.size(); ++i) {
    // A manifest that could not be read is not remembered, as the failure may pass.
    if (found[i] == nullptr || !found[i]->summary.has_manifest()) continue;
    Entry& entry = by_name_[subfolders[i].name];
    entry.seen = true;
    if (entry.checkpoint == found[i]) continue;
    entry.settled = entry.settled && IsSameSave(*entry.checkpoint, *found[i]);
    entry.version = subfolders[i].version;
    entry.checkpoint = found[i];
  }
  absl::erase_if(by_name_, [](auto& entry) { return !std::exchange(entry.second.seen, false); });
}

void ScanCache::SetLast(Listing listing, Clock::time_point start) {
  const absl::MutexLock lock(mutex_);
  if (!last_ || last_->second < start) last_.emplace(std::move(listing), start);
}

std::optional<Listing> ScanCache::Last(absl::Duration max_age) const {
  const absl::MutexLock lock(mutex_);
  if (!last_ || absl::FromChrono(Clock::now() - last_->second) > max_age) return std::nullopt;
  return last_->first;
}

Listing ScanCache::Unsettled(const Listing& listing) const {
  Listing unsettled;
  const absl::MutexLock lock(mutex_);
  for (const auto& checkpoint : listing) {
    const auto found = by_name_.find(checkpoint->summary.stored_name());
    if (found == by_name_.end() || !found->second.settled ||
        !IsSameSave(*found->second.checkpoint, *checkpoint)) {
      unsettled.push_back(checkpoint);
    }
  }
  return unsettled;
}

void ScanCache::Settle(const std::shared_ptr<const Listed>& checkpoint) {
  const absl::MutexLock lock(mutex_);
  Entry& entry = by_name_[checkpoint->summary.stored_name()];
  // No scan has seen what has just been committed. Without a version, the next one reads it.
  if (entry.checkpoint == nullptr) entry.checkpoint = checkpoint;
  if (IsSameSave(*entry.checkpoint, *checkpoint)) entry.settled = true;
}

}  // namespace tiepoint
