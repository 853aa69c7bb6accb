// Every change to a run, with the power cut or a call failing at each point in turn.

#include <cerrno>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/posix.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/memory_storage.h"
#include "tests/support/scenarios.h"
#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

using ::testing::AnyOfArray;
using ::testing::IsEmpty;

class PowerCutTest : public ::testing::TestWithParam<Scenario> {
 protected:
  static std::shared_ptr<MemoryStorage> Prepared(const MemoryStorage::Hook& hook) {
    auto storage = MemoryStorage::Make();
    GetParam().prepare(storage);
    storage->SyncAll();
    storage->SetHook([hook](std::string_view call, std::string_view path) {
      const bool refused = call == "exchange" && GetParam().name.ends_with("WithoutExchange");
      return refused ? StorageError(ENOSYS, call, path) : hook(call, path);
    });
    return storage;
  }

  // Both as it is found, and after the next save has cleared up.
  static void ExpectOneOf(const std::shared_ptr<Storage>& storage,
                          const std::vector<std::string>& states) {
    EXPECT_THAT(StateOf(storage), AnyOfArray(states));
    EXPECT_THAT(LeftAfterClearing(storage), IsEmpty());
    EXPECT_THAT(StateOf(storage), AnyOfArray(states));
    if (const std::string& path = GetParam().foreign_file; !path.empty()) {
      EXPECT_TRUE(Must(storage->Exists(path)));
    }
    for (const auto& [path, bytes] : GetParam().foreign_files) {
      const std::string now = Must(storage->Exists(path)) ? path : path + ".replaced";
      const auto file = storage->Open(now, Caching::kCached);
      ASSERT_OK(file);
      EXPECT_EQ(Must(ReadAll(**file, 99)), bytes);
    }
  }
};

TEST_P(PowerCutTest, APowerCutAtAnyPointLeavesTheOldOrTheNewWhole) {
  const Scenario& scenario = GetParam();
  std::vector<std::shared_ptr<Storage>> cut_short;
  std::vector<std::shared_ptr<Storage>> answered;
  std::shared_ptr<MemoryStorage> storage;
  storage = Prepared([&](std::string_view, std::string_view) {
    for (auto& image : storage->PowerCuts(/*afresh=*/false)) cut_short.push_back(std::move(image));
    return absl::OkStatus();
  });
  ASSERT_OK(scenario.act(
      storage, [&](const absl::Status&) { answered = storage->PowerCuts(/*afresh=*/true); }));
  for (auto& image : storage->PowerCuts(/*afresh=*/true)) answered.push_back(std::move(image));

  EXPECT_GE(cut_short.size(), 2);
  for (const auto& image : cut_short) ExpectOneOf(image, scenario.Allowed());
  for (const auto& image : answered) ExpectOneOf(image, scenario.after);
  storage->SetHook(nullptr);
  EXPECT_EQ(StateOf(storage), scenario.after.back());
}

// With a full disk for one call, or with a disk that is gone from that call on. The power is cut
// afterwards too.
TEST_P(PowerCutTest, AFailureOfAnyCallLeavesWhatTheAnswerSays) {
  const Scenario& scenario = GetParam();
  for (const int error : {ENOSPC, EIO}) {
    int failures = 0;
    for (int nth = 0; !HasFailure(); ++nth) {
      int left = nth;
      std::string failed;
      const auto storage = Prepared([&](std::string_view call, std::string_view path) {
        const bool fails = left == 0 || (left < 0 && error == EIO);
        if (left-- == 0) failed = std::string(call) + " " + std::string(path);
        return fails ? StorageError(error, call, path) : absl::OkStatus();
      });
      const absl::Status answer = scenario.act(storage, [](const absl::Status&) {});
      if (left >= 0) break;
      SCOPED_TRACE(::testing::Message() << "call " << nth << ", " << failed << ": " << answer);
      storage->SetHook(nullptr);
      failures += answer.ok() ? 0 : 1;
      EXPECT_TRUE(answer.ok() || KindOf(answer) != ErrorKind::kNone);
      EXPECT_TRUE(KindOf(answer) != ErrorKind::kOutcomeUnknown || error == EIO);
      for (const auto& image : storage->PowerCuts(/*afresh=*/true))
        ExpectOneOf(image, scenario.Allowed(answer));
      ExpectOneOf(storage, scenario.Allowed(answer));
    }
    EXPECT_GE(failures, 4);
  }
}

INSTANTIATE_TEST_SUITE_P(Changes, PowerCutTest,
                         ::testing::ValuesIn(Scenarios(/*with_overwrite=*/true)),
                         ::testing::PrintToStringParamName());

// This also shows that the tests above can fail.
TEST(SyncTest, ACommitNeedsEveryOneOfItsSyncs) {
  int syncs = 0;
  for (;; ++syncs) {
    const auto storage = MemoryStorage::Make();
    int left = syncs;
    std::string skipped;
    storage->SetHook([&](std::string_view call, std::string_view path) {
      if ((call != "finish" && call != "sync") || left-- != 0) return absl::OkStatus();
      skipped = path;
      return absl::CancelledError();
    });
    ASSERT_OK(SaveStep(storage, "a", 1));
    std::vector<std::string> states;
    for (const auto& image : storage->PowerCuts(/*afresh=*/true)) states.push_back(StateOf(image));
    if (left >= 0) {
      EXPECT_THAT(states, ::testing::Each("a=1"));
      break;
    }
    EXPECT_THAT(states, ::testing::Contains(::testing::Ne("a=1")))
        << "without the sync of " << skipped;
  }
  // Four files, the run's id, two staging folders and the run.
  EXPECT_EQ(syncs, 8);
}

}  // namespace
}  // namespace tiepoint::testing
