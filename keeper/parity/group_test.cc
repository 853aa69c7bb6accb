#include "keeper/parity/group.h"

#include "gtest/gtest.h"

namespace tiepoint {
namespace {

TEST(GroupTest, HostsAreCutIntoGroupsOfTwoToFive) {
  for (int hosts = 2; hosts < 200; ++hosts) {
    SCOPED_TRACE(hosts);
    int next = 0;
    while (next < hosts) {
      const Group group = Group::Of(next, hosts);
      ASSERT_EQ(group.first, next);
      ASSERT_GE(group.size, 2);
      ASSERT_LE(group.size, Group::kLargest);
      for (; group.Has(next); ++next) {
        EXPECT_EQ(Group::Of(next, hosts).first, group.first);
        EXPECT_EQ(Group::Of(next, hosts).size, group.size);
      }
    }
    EXPECT_EQ(next, hosts);
  }
}

TEST(GroupTest, EachOtherHostHoldsOneChunk) {
  const Group group{.first = 5, .size = 4};
  for (int owner = 5; owner < 9; ++owner) {
    for (int chunk = 0; chunk < group.chunks(); ++chunk) {
      const int holder = group.HolderOf(chunk, owner);
      EXPECT_TRUE(group.Has(holder));
      EXPECT_NE(holder, owner);
      EXPECT_EQ(group.ChunkFor(holder, owner), chunk);
    }
  }
}

}  // namespace
}  // namespace tiepoint
