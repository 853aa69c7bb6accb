#include "snapshot/turns.h"

#include <utility>

namespace tiepoint {

int Turns::Free(uint64_t spared) {
  if (spared != 0 && held_[1 - kept_].number == spared) kept_ = 1 - kept_;
  kept_ = saving_.value_or(kept_);
  return 1 - kept_;
}

void Turns::Begin(int buffer, Inventory inventory) {
  held_[buffer] = {++count_, std::move(inventory)};
  unsettled_ = buffer;
}

void Turns::Settle(bool is_whole) {
  const int buffer = *std::exchange(unsettled_, std::nullopt);
  if (!is_whole) held_[buffer] = {};
  // Keep this snapshot's buffer, unless the snapshot has failed or been saved meanwhile. The
  // snapshot before it may then hold more.
  if (held_[buffer].number != 0) kept_ = buffer;
}

void Turns::NoteSaving(const Inventory& saved) {
  notes_.clear_reported_attempt();
  notes_.clear_reported_covers();
  notes_.clear_reported_snapshot();
  for (int buffer = 0; buffer < std::ssize(held_); ++buffer) {
    if (buffer == saving_) {
      notes_.set_reported_snapshot(held_[buffer].number);
    } else if (saved.Includes(held_[buffer].inventory)) {
      notes_.set_reported_covers(std::max(notes_.reported_covers(), held_[buffer].number));
    }
  }
}

bool Turns::NoteSavingLast() {
  saving_ = unsettled_;
  const Held& last = held_[*saving_];
  NoteSaving(last.inventory);
  if (notes_.reported_covers() == held_[1 - *saving_].number) return false;
  notes_.set_partial(last.number);
  return true;
}

void Turns::NoteReported(const std::string& name, const std::string& attempt) {
  notes_.set_reported_name(name);
  notes_.set_reported_attempt(attempt);
}

std::optional<int> Turns::NoteCommitted(bool is_sound) {
  if (is_sound) notes_.set_covered(std::max(notes_.covered(), notes_.reported_covers()));
  notes_.clear_reported_attempt();
  return DropSaved();
}

std::optional<int> Turns::NoteFailed(bool could_never_succeed) {
  if (could_never_succeed) return DropSaved();
  saving_.reset();
  return std::nullopt;
}

std::optional<int> Turns::DropSaved() {
  if (saving_) held_[*saving_] = {};
  return std::exchange(saving_, std::nullopt);
}

bool Turns::IsOverwrittenBy(const Inventory& destination) const {
  return std::ranges::any_of(
      held_, [&](const Held& one) { return one.inventory.IsOverwrittenBy(destination); });
}

}  // namespace tiepoint
