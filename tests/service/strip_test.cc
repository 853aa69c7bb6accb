// A strip in a folder, with somebody else acting at each of its storage calls in turn.

#include "store/catalogue/strip.h"

#include <cerrno>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "base/posix.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "store/catalogue/commit.h"
#include "store/catalogue/pruning.h"
#include "store/catalogue/rollback.h"
#include "store/folder/folder_storage.h"
#include "tests/support/faulty_storage.h"
#include "tests/support/scenarios.h"
#include "tests/support/testing.h"
#include "tiepoint/client/run_client.h"

namespace tiepoint::testing {
namespace {

using ::testing::AnyOf;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

// Has "a" and "b", both with training state.
struct TrainedRun {
  TrainedRun() {
    EXPECT_OK(SaveTrained(storage, "a", 1));
    EXPECT_OK(SaveTrained(storage, "b", 2));
  }

  std::vector<std::string> StateFiles() const { return NamesIn(root / "run/a/state"); }

  TempFolder root;
  std::shared_ptr<Storage> storage = Must(OpenFolderStorage(root.path()));
  Catalogue catalogue{storage, "run"};
};

// For each call of a strip of "a": runs `meanwhile` before that call, and `check` in the end. A
// failure of `meanwhile` is that call's, and that of all later ones. Returns the states it has
// seen.
std::set<std::string> AtEachCall(const std::function<absl::Status(TrainedRun&)>& meanwhile,
                                 const std::function<void(TrainedRun&)>& check) {
  std::set<std::string> states;
  for (int nth = 0; !::testing::Test::HasFailure(); ++nth) {
    TrainedRun run;
    int left = nth;
    absl::Status fate;
    const auto hooked = WithHook(run.storage, [&](std::string_view, std::string_view) {
      if (left-- == 0) fate = meanwhile(run);
      return fate;
    });
    const absl::Status answer = Strip({hooked, "run"}, ReferenceTo("a"), IgnoreProgress).status();
    if (left >= 0) break;
    SCOPED_TRACE(::testing::Message() << "call " << nth << ": " << answer);
    states.insert(StateOf(run.storage));
    check(run);
  }
  return states;
}

void Nothing(TrainedRun& /*run*/) {}

TEST(StripTest, AReaderThatHasOpenedItWholeGoesOnReading) {
  std::optional<Checkpoint> reader;
  const auto states = AtEachCall(
      [&](TrainedRun& run) {
        reader = Must(Must(RunClient::Connect(run.root / "run")).Open("a"));
        return absl::OkStatus();
      },
      [&](TrainedRun& /*run*/) {
        for (const FileInfo& file : reader->files()) EXPECT_OK(reader->ReadFile(file.path));
        reader.reset();
      });
  EXPECT_THAT(states, ElementsAre("a=1 b=2", "a=1~ b=2"));
}

TEST(StripTest, APinOfTheWholeCheckpointKeepsItWhole) {
  bool was_whole = false;
  AtEachCall(
      [&](TrainedRun& run) {
        was_whole = StateOf(run.storage) == "a=1 b=2";
        return SetPinned(run.catalogue, ReferenceTo("a"), true);
      },
      [&](TrainedRun& run) {
        if (was_whole) {
          EXPECT_EQ(StateOf(run.storage), "a=1* b=2");
        }
      });
}

TEST(StripTest, ARollbackToItEitherKeepsItWholeOrIsRefused) {
  const auto states = AtEachCall(
      [&](TrainedRun& run) {
        RollBack(run.catalogue, ReferenceTo("a")).IgnoreError();
        return absl::OkStatus();
      },
      Nothing);
  EXPECT_THAT(states, ElementsAre("a=1 b=2-", "a=1~ b=2"));
}

TEST(StripTest, ItNeverReachesASuccessorOfItsName) {
  const auto states = AtEachCall(
      [](TrainedRun& run) { return SaveTrained(run.storage, "a", 3); },
      [](TrainedRun& run) {
        EXPECT_THAT(run.StateFiles(),
                    ElementsAre("blocks.bin", "table.pb", "tensors.safetensors", "values.pb"));
      });
  EXPECT_THAT(states, ElementsAre("b=2 a=3"));
}

TEST(StripTest, ADeletedCheckpointDoesNotComeBack) {
  const auto states =
      AtEachCall([](TrainedRun& run) { return Delete(run.catalogue, ReferenceTo("a")); },
                 [](TrainedRun& run) {
                   EXPECT_THAT(NamesIn(run.root / "run"), ElementsAre(".tiepoint", "b"));
                 });
  EXPECT_THAT(states, ElementsAre("b=2"));
}

TEST(StripTest, OfTwoStripsOneWins) {
  const auto states = AtEachCall(
      [](TrainedRun& run) {
        Strip(run.catalogue, ReferenceTo("a"), IgnoreProgress).IgnoreError();
        return absl::OkStatus();
      },
      Nothing);
  EXPECT_THAT(states, ElementsAre("a=1~ b=2"));
}

absl::Status Die(TrainedRun& /*run*/) { return StorageError(EIO, "reach", "the disk"); }

TEST(StripTest, KeepStateFinishesWhatADeadStripHasLeft) {
  v1::Retention retention;
  retention.set_keep_state(1);
  AtEachCall(Die, [&](TrainedRun& run) {
    ASSERT_OK(Prune(run.catalogue, retention));
    EXPECT_EQ(StateOf(run.storage), "a=1~ b=2");
    EXPECT_THAT(run.StateFiles(), ElementsAre("stripped.blocks.bin", "stripped.safetensors",
                                              "stripped.table.pb", "table.pb"));
    EXPECT_THAT(NamesIn(run.root / "run/.tiepoint/stripping"), IsEmpty());
  });
}

TEST(StripTest, PruningLeavesNothingOfADeadStrip) {
  AtEachCall(Die, [](TrainedRun& run) {
    EXPECT_THAT(StateOf(run.storage), AnyOf("a=1 b=2", "a=1~ b=2"));
    ASSERT_OK(PruneNamed(run.catalogue, "a"));
    EXPECT_THAT(NamesIn(run.root / "run"), ElementsAre(".tiepoint", "b"));
  });
}

}  // namespace
}  // namespace tiepoint::testing
