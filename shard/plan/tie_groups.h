#ifndef TIEPOINT_SHARD_PLAN_TIE_GROUPS_H_
#define TIEPOINT_SHARD_PLAN_TIE_GROUPS_H_

#include <cstddef>
#include <span>
#include <vector>

#include "tiepoint/shard/state.h"

namespace tiepoint {

// A tie among names that go by number.
struct NumberedTie {
  std::vector<int> names;
  Tie::Claim claim = Tie::Claim::kNone;
};

// Splits the names [0, count) into groups, joining ties that share a name. A name in no tie is a
// group of one. Each group has its kept name first and the others in ascending order.
//
// The kept name leads a tie with the group's strongest claim. Among several, the first that no
// equally strong tie calls an alias wins. Without any claim it is the lowest number.
std::vector<std::vector<int>> JoinTies(size_t count, std::span<const NumberedTie> ties);

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_PLAN_TIE_GROUPS_H_
