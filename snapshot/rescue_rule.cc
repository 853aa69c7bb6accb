#include "snapshot/rescue_rule.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <string_view>

#include "absl/container/flat_hash_set.h"
#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {

Inventory Inventory::Of(const State& state) {
  Inventory inventory;
  const auto add = [&](std::string_view part, const StateDict& dict) {
    for (const auto& [name, tensor] : dict.tensors) {
      inventory.names_.push_back(absl::HashOf(part, name));
      for (const Piece& piece : tensor.pieces) {
        // Memory with an owner may be a copy, made from a device.
        if (piece.memory.indirect != nullptr || piece.memory.owner != nullptr) {
          inventory.has_indirect_memory_ = true;
        } else if (piece.memory.address != nullptr) {
          inventory.addresses_.push_back(piece.memory.address);
        }
      }
    }
  };
  add(kModelPart, state.model);
  add(kStatePart, state.tensors);
  for (const auto& [part, dict] : state.parts) add(part, dict);
  if (state.values.kind() != Value::Kind::kDict) return inventory;
  for (const auto& [key, value] : state.values.entries())
    inventory.names_.push_back(absl::HashOf(key));
  return inventory;
}

bool Inventory::Includes(const Inventory& other) const {
  if (names_ == other.names_) return true;
  const absl::flat_hash_set<size_t> own(names_.begin(), names_.end());
  return std::ranges::all_of(other.names_, [&](size_t name) { return own.contains(name); });
}

bool Inventory::IsOverwrittenBy(const Inventory& destination) const {
  const absl::flat_hash_set<const void*> own(addresses_.begin(), addresses_.end());
  return (has_indirect_memory_ && destination.has_indirect_memory_) ||
         std::ranges::any_of(destination.addresses_,
                             [&](const void* one) { return own.contains(one); });
}

std::vector<uint64_t> ChooseSnapshots(const std::vector<const v1::Rescue*>& requests,
                                      const std::map<std::string, bool>& committed) {
  // A save covers a snapshot if it does so on all ranks, and a load voids it if it does so on any.
  uint64_t covered = std::numeric_limits<uint64_t>::max();
  uint64_t voided = 0;
  std::map<uint64_t, size_t> holders;
  for (const v1::Rescue* request : requests) {
    const v1::SavesSoFar& saves = request->saves();
    const auto reported = committed.find(saves.reported_attempt());
    const bool is_committed = reported != committed.end();
    covered = std::min(
        covered,
        std::max(saves.covered(), is_committed && reported->second ? saves.reported_covers() : 0));
    voided = std::max(voided, saves.voided());
    for (const uint64_t snapshot : request->snapshots()) {
      if (!is_committed || snapshot != saves.reported_snapshot()) ++holders[snapshot];
    }
  }
  std::vector<uint64_t> chosen;
  for (const auto& [snapshot, count] : std::views::reverse(holders)) {
    if (count == requests.size() && snapshot > std::max(covered, voided))
      chosen.push_back(snapshot);
  }
  // A save of the weights alone that a kill has cut short must not cost the whole state.
  if (chosen.size() == 2 && std::ranges::any_of(requests, [&](const v1::Rescue* request) {
        return request->saves().partial() == chosen.front();
      })) {
    std::ranges::reverse(chosen);
  }
  return chosen;
}

bool CouldNeverBeSaved(const absl::Status& failure) {
  const ErrorKind kind = KindOf(failure);
  return kind == ErrorKind::kLayout || kind == ErrorKind::kMismatch ||
         (kind == ErrorKind::kNone && absl::IsInvalidArgument(failure));
}

absl::Status CheckSnapshotStands(const Catalogue::Scanned& run, int64_t term) {
  for (const v1::Rollback& rollback : run.lineage.rollbacks()) {
    if (rollback.term() > term && run.lineage.IsOwnLine(rollback.line()))
      return absl::AbortedError("the run has been rolled back since the snapshot was taken");
  }
  for (const auto& one : run.checkpoints) {
    // Only a sound commit voids the snapshot. A later trainer may have resumed from this very
    // snapshot, and have committed nothing sound since.
    if (one->manifest().term() > term && run.lineage.Includes(*one) &&
        one->summary.diverged().empty())
      return absl::AbortedError(
          absl::StrCat("a later trainer has committed ", Quote(one->summary.name())));
  }
  return absl::OkStatus();
}

}  // namespace tiepoint
