#include "tests/support/testing.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/match.h"
#include "absl/time/clock.h"

namespace tiepoint::testing {

namespace fs = std::filesystem;

bool Is(const absl::Status& status, absl::StatusCode code) { return status.code() == code; }

bool Is(const absl::Status& status, ErrorKind kind) { return KindOf(status) == kind; }

bool Mentions(const absl::Status& status, const std::vector<std::string>& phrases) {
  return std::ranges::all_of(phrases, [&](const std::string& phrase) {
    return absl::StrContains(status.message(), phrase);
  });
}

Random::Random()
    : engine_([] {
        const char* given = std::getenv("TIEPOINT_TEST_SEED");
        const uint64_t seed = given != nullptr ? std::stoull(given) : 1;
        std::cerr << "TIEPOINT_TEST_SEED=" << seed << '\n';
        return seed;
      }()) {}

int64_t Random::Between(int64_t low, int64_t high) {
  return std::uniform_int_distribution<int64_t>(low, high)(engine_);
}

std::string Random::Bytes(int64_t count) {
  std::string bytes(count, '\0');
  for (char& byte : bytes) byte = static_cast<char>(engine_());
  return bytes;
}

TempFolder::TempFolder(const std::string& parent)
    : path_(fs::canonical(parent) / "tiepoint-XXXXXX") {
  CHECK(mkdtemp(path_.data()) != nullptr);
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

std::string ReadBytes(const std::string& path) {
  const std::ifstream file(path, std::ios::binary);
  CHECK(file.is_open()) << path;
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return std::move(bytes).str();
}

void WriteBytes(const std::string& path, const std::string& bytes) {
  fs::create_directories(fs::path(path).parent_path());
  CHECK(std::ofstream(path, std::ios::binary) << bytes) << path;
}

void FlipBit(const std::string& path, int64_t offset) {
  std::string bytes = ReadBytes(path);
  bytes.at(offset) ^= 4;
  WriteBytes(path, bytes);
}

std::vector<std::string> NamesIn(const std::string& folder) {
  std::vector<std::string> names;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder, absent))
    names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

std::map<std::string, std::string> FilesIn(const std::string& folder) {
  std::map<std::string, std::string> files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file())
      files[entry.path().lexically_relative(folder)] = ReadBytes(entry.path());
  }
  return files;
}

bool Eventually(const std::function<bool()>& condition) {
  for (int tries = 0; tries < 3000; ++tries) {
    if (condition()) return true;
    absl::SleepFor(absl::Milliseconds(10));
  }
  return false;
}

}  // namespace tiepoint::testing
