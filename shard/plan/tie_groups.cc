#include "shard/plan/tie_groups.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>
#include <tuple>
#include <vector>

namespace tiepoint {

std::vector<std::vector<int>> JoinTies(size_t count, std::span<const NumberedTie> ties) {
  // Union-find, where a group's root is its lowest number.
  std::vector<int> parent(count);
  std::iota(parent.begin(), parent.end(), 0);
  const auto root_of = [&](int name) {
    while (parent[name] != name) name = parent[name] = parent[parent[name]];
    return name;
  };

  struct Standing {
    Tie::Claim as_kept = Tie::Claim::kNone;
    Tie::Claim as_alias = Tie::Claim::kNone;
  };
  std::vector<Standing> standing(count);
  for (const NumberedTie& tie : ties) {
    for (int name : tie.names) {
      const int a = root_of(tie.names.front());
      const int b = root_of(name);
      parent[std::max(a, b)] = std::min(a, b);
      Tie::Claim& claim =
          name == tie.names.front() ? standing[name].as_kept : standing[name].as_alias;
      claim = std::max(claim, tie.claim);
    }
  }

  std::vector<std::vector<int>> groups;
  std::vector<size_t> group_of_root(count);
  for (int name = 0; name < std::ssize(parent); ++name) {
    const int root = root_of(name);
    if (root == name) {
      group_of_root[root] = groups.size();
      groups.emplace_back();
    }
    groups[group_of_root[root]].push_back(name);
  }
  for (std::vector<int>& group : groups) {
    const auto kept = std::ranges::max_element(group, {}, [&](int name) {
      return std::tuple(standing[name].as_kept, standing[name].as_alias < standing[name].as_kept);
    });
    std::rotate(group.begin(), kept, kept + 1);
  }
  return groups;
}

}  // namespace tiepoint
