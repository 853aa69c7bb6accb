#include "base/text.h"

#include <utf8_validity.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace tiepoint {
namespace {

// UTF-8 writes the C1 controls, which terminals obey, as 0xc2 and then 0x80 to 0x9f.
bool HasC1Control(std::string_view text) {
  return std::ranges::adjacent_find(text, [](unsigned char lead, unsigned char next) {
           return lead == 0xc2 && next < 0xa0;
         }) != text.end();
}

}  // namespace

bool IsUtf8(std::string_view text) { return utf8_range::IsStructurallyValid(text); }

std::string Printable(std::string_view text) {
  return IsUtf8(text) && !HasC1Control(text) ? absl::Utf8SafeCHexEscape(text)
                                             : absl::CHexEscape(text);
}

std::string Quote(std::string_view text) {
  constexpr size_t kLongest = 300;
  return absl::StrCat("'", Printable(text.substr(0, kLongest)),
                      text.size() > kLongest ? "...'" : "'");
}

std::string FormatRanks(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  std::vector<std::string> spans;
  for (size_t first = 0; first < ranks.size();) {
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last - first < 3) last = first;
    spans.push_back(last == first ? absl::StrCat(ranks[first])
                                  : absl::StrCat(ranks[first], "-", ranks[last]));
    first = last + 1;
  }
  return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ", FormatList(spans));
}

std::string FormatList(const std::vector<std::string>& items, std::string_view separator) {
  constexpr size_t kShown = 10;
  std::string text =
      absl::StrJoin(std::span(items).first(std::min(items.size(), kShown)), separator);
  if (items.size() > kShown) absl::StrAppend(&text, " and ", items.size() - kShown, " more");
  return text;
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1000) return absl::StrCat(bytes, " B");
  auto amount = static_cast<double>(bytes);
  for (const char* unit : {"kB", "MB", "GB", "TB"}) {
    amount /= 1000;
    if (amount < 999.5) return absl::StrFormat("%.3g %s", amount, unit);
  }
  return absl::StrFormat("%.0f TB", amount);
}

}  // namespace tiepoint
