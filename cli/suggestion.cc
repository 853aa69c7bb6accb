#include "cli/suggestion.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tiepoint {
namespace {

// How many letters must be added, removed or changed.
size_t Distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t changed = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({changed, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string SuggestCommand(std::string_view word, const std::vector<std::string>& commands) {
  const std::map<std::string_view, std::string> other_words = {
      {"check", "verify"}, {"compare", "diff"}, {"copy", "cp"},      {"delete", "rm"},
      {"info", "show"},    {"inspect", "show"}, {"list", "ls"},      {"mirror", "cp"},
      {"remove", "rm"},    {"du", "runs"},      {"mean", "average"}, {"serve", "ui"},
      {"web", "ui"}};
  if (const auto found = other_words.find(word); found != other_words.end()) return found->second;
  const auto distance = [&](const std::string& command) { return Distance(word, command); };
  const std::string nearest = std::ranges::min(commands, {}, distance);
  return distance(nearest) <= std::min<size_t>(2, (word.size() + 1) / 2) ? nearest : "";
}

}  // namespace tiepoint
