#ifndef TIEPOINT_SNAPSHOT_TURNS_H_
#define TIEPOINT_SNAPSHOT_TURNS_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "snapshot/rescue_rule.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// Which snapshot lies in which of a rank's two buffers, and what has become of each. Snapshots are
// numbered from 1. A buffer is written over only when the other is whole on all ranks, or is being
// saved. So a kill leaves one that all ranks have, but for one moment: while ranks that have heard
// of a save's end write over another buffer than those that have not. Not thread-safe.
class Turns {
 public:
  // The number of the last snapshot, even if that was skipped.
  uint64_t count() const { return count_; }
  // The buffer of the last snapshot, until that is settled.
  std::optional<int> unsettled() const { return unsettled_; }
  std::optional<int> saving() const { return saving_; }
  // For the keeper.
  const v1::SavesSoFar& notes() const { return notes_; }

  // The buffer for the next snapshot. What lies there stays held until Begin. The last snapshot
  // must be settled. It spares the snapshot `spared` if it holds that and no save is under way.
  int Free(uint64_t spared = 0);
  // The number of the newest snapshot that it holds, or 0. The last snapshot must be settled.
  uint64_t newest() const { return std::max(held_[0].number, held_[1].number); }
  // The next snapshot is being written to that buffer.
  void Begin(int buffer, Inventory inventory);
  // Counts a skipped snapshot. An unsettled last one stays held, as all ranks may yet have it.
  void Skip() {
    unsettled_.reset();
    ++count_;
  }
  // Says whether all ranks have the last snapshot, and could save it.
  void Settle(bool is_whole);

  // Call NoteSaving before a save that holds `saved`, and NoteSavingLast before a save of the last
  // snapshot.
  void NoteSaving(const Inventory& saved);
  // True if that save holds less than the snapshot before it, which the keeper must hear at once.
  bool NoteSavingLast();
  void NoteReported(const std::string& name, const std::string& attempt);
  // Call one of these after the save. Each returns the buffer of the save's own snapshot if that is
  // of no more use.
  std::optional<int> NoteCommitted(bool is_sound);
  std::optional<int> NoteFailed(bool could_never_succeed);

  // Whether a load into `destination` replaces the state of a snapshot that it holds.
  bool IsOverwrittenBy(const Inventory& destination) const;
  void VoidAll() { notes_.set_voided(count_); }
  // HoldsAny: a snapshot is left that no load has voided. HoldsUnsaved: no save covers it either.
  bool HoldsAny() const { return HoldsAbove(notes_.voided()); }
  bool HoldsUnsaved() const { return HoldsAbove(std::max(notes_.voided(), notes_.covered())); }

 private:
  struct Held {
    uint64_t number = 0;  // 0 for none
    Inventory inventory;
  };

  bool HoldsAbove(uint64_t number) const { return newest() > number; }
  std::optional<int> DropSaved();

  uint64_t count_ = 0;
  std::array<Held, 2> held_;
  int kept_ = 1;  // the buffer that is not written next
  std::optional<int> unsettled_;
  std::optional<int> saving_;
  v1::SavesSoFar notes_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SNAPSHOT_TURNS_H_
