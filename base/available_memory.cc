#include "base/available_memory.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace tiepoint {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

// The number that follows `key`, or without a key the first word.
std::optional<int64_t> NumberIn(const fs::path& path, std::string_view key = "") {
  std::ifstream file(path);
  std::string word;
  while (!key.empty() && file >> word && word != key) {
  }
  if (int64_t number = 0; file >> word && absl::SimpleAtoi(word, &number)) return number;
  return std::nullopt;
}

int64_t RoomIn(const fs::path& group, bool is_v2) {
  const auto limit = NumberIn(group / (is_v2 ? "memory.max" : "memory.limit_in_bytes"));
  auto used = NumberIn(group / (is_v2 ? "memory.current" : "memory.usage_in_bytes"));
  if (!limit || !used) return kUnlimited;
  // The page cache gives way.
  for (const std::string key : {"active_file", "inactive_file"})
    *used -= NumberIn(group / "memory.stat", is_v2 ? key : "total_" + key).value_or(0);
  return std::max<int64_t>(*limit - std::max<int64_t>(*used, 0), 0);
}

}  // namespace

int64_t AvailableMemory(const fs::path& root) {
  const std::optional<int64_t> kibibytes = NumberIn(root / "proc/meminfo", "MemAvailable:");
  int64_t available = kibibytes ? *kibibytes * 1024 : kUnlimited;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3 || !(fields[1].empty() || fields[1] == "memory")) continue;
    // Any group above may set the limit, and in a container only the top one may be mounted.
    fs::path group = root / "sys/fs/cgroup" / fields[1];
    available = std::min(available, RoomIn(group, fields[1].empty()));
    for (const fs::path& name : fs::path(fields[2]).relative_path())
      available = std::min(available, RoomIn(group /= name, fields[1].empty()));
  }
  return available;
}

}  // namespace tiepoint
