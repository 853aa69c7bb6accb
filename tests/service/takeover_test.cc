#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/strings/match.h"
#include "gmock/gmock.h"
#include "store/catalogue/commit.h"
#include "store/catalogue/trainer_lease.h"
#include "store/folder/folder_storage.h"
#include "tests/support/faulty_storage.h"
#include "tests/support/testing.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint::testing {
namespace {

TEST(TakeoverTest, CutShortAtAnyCallItLeavesTheOldHolderOrLetsTheNextIn) {
  for (int cut = 1;; ++cut) {
    const TempFolder root;
    const auto storage = Must(OpenFolderStorage(root.path()));
    const Catalogue run(storage, "run");
    const auto holder = Must(TrainerLease::Take(run, {.who = "the first"}));
    const auto attempt = Must(Attempt::Begin(run, {"a"}, {}));
    ASSERT_OK(holder->Announce("a", attempt->id()));
    // To others, it has ended.
    for (const std::string& file : NamesIn(root / "run/.tiepoint/trainer")) {
      if (absl::StrContains(file, "lease")) {
        ASSERT_OK(storage->Remove("run/.tiepoint/trainer/" + file));
      }
    }

    std::atomic<int> calls = 0;
    const auto dying = WithHook(storage, [&](std::string_view, std::string_view) {
      return ++calls < cut ? absl::OkStatus()
                           : WithKind(absl::UnavailableError("dead"), ErrorKind::kStorage);
    });
    const bool has_taken_over = TrainerLease::Take({dying, "run"}, {.who = "the second"}).ok();
    if (has_taken_over) {
      EXPECT_THAT(holder->Check(), Fails(absl::StatusCode::kAborted, "the second"));
    }

    // Whoever comes next finishes the fence.
    const auto next = Must(TrainerLease::Take(run, {.who = "the third"}));
    EXPECT_OK(next->Check());
    EXPECT_THAT(holder->Announce("b", "attempt"), Fails(absl::StatusCode::kAborted, "the third"));
    EXPECT_THAT(NamesIn(root / "run/.tiepoint/staging"), ::testing::IsEmpty()) << cut;
    if (calls < cut) break;
  }
}

TEST(TakeoverTest, OfManyThatStartAtOnceOneHoldsTheLine) {
  const TempFolder root;
  const Catalogue run(Must(OpenFolderStorage(root.path())), "run");
  std::array<std::unique_ptr<TrainerLease>, 8> leases;
  {
    std::vector<std::jthread> threads;
    threads.reserve(leases.size());
    for (auto& lease : leases) {
      threads.emplace_back([&] {
        lease = TrainerLease::Take(run, {.who = "one", .is_wanted = [] { return false; }})
                    .value_or(nullptr);
      });
    }
  }
  EXPECT_EQ(std::ranges::count_if(leases, [](const auto& one) { return one != nullptr; }), 1);
}

}  // namespace
}  // namespace tiepoint::testing
