#include "shard/describe.h"

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "shard/parts.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {

std::string DescribeTensor(std::string_view part, std::string_view name) {
  if (part == kModelPart) return absl::StrCat("tensor ", Quote(name));
  if (part == kStatePart) return absl::StrCat("state tensor ", Quote(name));
  if (part == kFilesPart) return absl::StrCat("attached file ", Quote(name));
  if (part == kRankCopiesPart) return absl::StrCat("the copy ", Quote(name));
  return absl::StrCat("tensor ", Quote(name), " of part ", Quote(part));
}

std::string FormatShape(std::span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

std::string FormatBox(const Box& box) {
  std::vector<std::string> axes;
  axes.reserve(box.size.size());
  for (size_t axis = 0; axis < box.size.size(); ++axis) {
    axes.push_back(absl::StrCat(box.offset[axis], ":", box.offset[axis] + box.size[axis]));
  }
  return absl::StrCat("[", absl::StrJoin(axes, ", "), "]");
}

std::string FormatPath(const Value::Path& path) {
  std::string text;
  for (const Value::Key& key : path) {
    const auto* name = std::get_if<std::string>(&key);
    absl::StrAppend(&text, "[",
                    name != nullptr ? Quote(*name) : absl::StrCat(std::get<int64_t>(key)), "]");
  }
  return text;
}

}  // namespace tiepoint
