#ifndef TIEPOINT_TESTS_SUPPORT_TESTING_H_
#define TIEPOINT_TESTS_SUPPORT_TESTING_H_

#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint::testing {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

#define ASSERT_OK(expression) ASSERT_EQ(::tiepoint::testing::StatusOf(expression), absl::OkStatus())
#define EXPECT_OK(expression) EXPECT_EQ(::tiepoint::testing::StatusOf(expression), absl::OkStatus())

// Ends the test program on a failure, where a test cannot go on without the value.
template <typename T>
T Must(absl::StatusOr<T> result) {
  return std::move(result).value();
}

bool Is(const absl::Status& status, absl::StatusCode code);
bool Is(const absl::Status& status, ErrorKind kind);
bool Mentions(const absl::Status& status, const std::vector<std::string>& phrases);

MATCHER_P2(FailsLike, cause, phrases, "") {
  *result_listener << "which is " << StatusOf(arg);
  return Is(StatusOf(arg), cause) && Mentions(StatusOf(arg), phrases);
}

// Matches a failure with this code or kind, whose message has all the phrases.
template <typename Cause, typename... Phrases>
auto Fails(Cause cause, const Phrases&... phrases) {
  return FailsLike(cause, std::vector<std::string>{phrases...});
}

// Seeded from TIEPOINT_TEST_SEED, or with a constant. The seed is logged.
class Random {
 public:
  Random();
  // From `low` to `high`, both included.
  int64_t Between(int64_t low, int64_t high);
  bool OneIn(int n) { return Between(1, n) == 1; }
  std::string Bytes(int64_t count);
  std::mt19937_64& engine() { return engine_; }

 private:
  std::mt19937_64 engine_;
};

// A new folder, removed with the object.
class TempFolder {
 public:
  explicit TempFolder(const std::string& parent = ::testing::TempDir());
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_;
};

std::string ReadBytes(const std::string& path);
void WriteBytes(const std::string& path, const std::string& bytes);
void FlipBit(const std::string& path, int64_t offset);
// The names in a folder, sorted; none if it is absent.
std::vector<std::string> NamesIn(const std::string& folder);
// The contents of all files below a folder, by relative path.
std::map<std::string, std::string> FilesIn(const std::string& folder);

// Polls until `condition` holds. False after half a minute.
bool Eventually(const std::function<bool()>& condition);

}  // namespace tiepoint::testing

#endif  // TIEPOINT_TESTS_SUPPORT_TESTING_H_
