#include "cli/selection.h"

#include <fnmatch.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "store/storage.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {

bool Selection::Includes(const std::string& part, const std::string& name) const {
  return patterns.empty() || std::ranges::any_of(patterns, [&](const std::string& pattern) {
           return pattern == name || fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
                  fnmatch(pattern.c_str(), JoinPath(part, name).c_str(), 0) == 0;
         });
}

std::string Selection::RowOf(std::string_view part, const std::string& name) const {
  if (!folds) return name;
  // optimizer/MODEL/PARAMETER/KIND
  std::vector<std::string_view> words = absl::StrSplit(name, '/');
  if (part == kStatePart && words.size() > 3 && words[0] == "optimizer") {
    words[2] = "*";
    return absl::StrJoin(words, "/");
  }
  words = absl::StrSplit(name, '.');
  for (std::string_view& word : words) {
    if (!word.empty() && std::ranges::all_of(word, absl::ascii_isdigit)) word = "*";
  }
  return absl::StrJoin(words, ".");
}

bool Matches::Includes(const std::string& part, const std::string& name) {
  std::erase_if(unmatched_, [&](const std::string& pattern) {
    return Selection{.patterns = {pattern}}.Includes(part, name);
  });
  return selection_.Includes(part, name);
}

absl::Status Matches::Check(absl::StatusCode code, std::string_view option) const {
  if (unmatched_.empty()) return absl::OkStatus();
  return {code, absl::StrCat(option, " matches no tensor with ", Quote(unmatched_.front()))};
}

}  // namespace tiepoint
