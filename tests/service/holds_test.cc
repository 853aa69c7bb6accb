#include "store/catalogue/holds.h"

#include <chrono>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "gmock/gmock.h"
#include "store/catalogue/catalogue.h"
#include "store/folder/folder_storage.h"
#include "tests/support/faulty_storage.h"
#include "tests/support/scenarios.h"
#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

TEST(HoldsTest, ALeaseThatIsRenewedBetweenThePrunersLooksStillHolds) {
  const TempFolder root;
  const auto storage = Must(OpenFolderStorage(root.path()));
  ASSERT_OK(SaveStep(storage, "a", 1));
  const Catalogue run(storage, "run");
  auto lease = HoldAfter(run, 0, 2);
  // The pruner clears this one after it has listed the follower's, and before it looks at that.
  const std::string dead = root / "run/.tiepoint/readers/0-dead";
  WriteBytes(dead, "");
  std::filesystem::last_write_time(dead,
                                   std::filesystem::last_write_time(dead) - std::chrono::hours(1));
  int renewals = 0;
  const auto pruners = WithHook(storage, [&](std::string_view, std::string_view path) {
    if (path.ends_with("0-dead")) {
      lease = HoldAfter(run, 0, 2);
      ++renewals;
    }
    return absl::OkStatus();
  });
  const Listed held = Must(run.Get(ReferenceTo("a")));
  EXPECT_TRUE(Must(IsHeld({pruners, "run"}, held.manifest())));
  EXPECT_EQ(renewals, 1);
  lease.reset();
  EXPECT_FALSE(Must(IsHeld(run, held.manifest())));
}

}  // namespace
}  // namespace tiepoint::testing
