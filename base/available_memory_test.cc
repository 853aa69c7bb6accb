#include "base/available_memory.h"

#include <filesystem>
#include <string>

#include "gtest/gtest.h"
#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

TEST(AvailableMemoryTest, TheTightestLimitCounts) {
  const TempFolder root;
  const auto write = [&](const std::string& path, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(root / path).parent_path());
    WriteBytes(root / path, text);
  };
  write("proc/meminfo", "MemTotal: 99 kB\nMemAvailable: 9 kB\n");
  EXPECT_EQ(AvailableMemory(root.path()), 9216);

  write("proc/self/cgroup", "4:memory:/not/mounted\n0::/pod/container\n");
  write("sys/fs/cgroup/pod/container/memory.max", "max\n");
  write("sys/fs/cgroup/pod/container/memory.current", "1\n");
  write("sys/fs/cgroup/pod/memory.max", "5000\n");
  write("sys/fs/cgroup/pod/memory.current", "3000\n");
  write("sys/fs/cgroup/pod/memory.stat", "shmem 900\ninactive_file 100\nactive_file 20\n");
  EXPECT_EQ(AvailableMemory(root.path()), 2120);

  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "300\n");
  EXPECT_EQ(AvailableMemory(root.path()), 400);
}

}  // namespace

}  // namespace tiepoint::testing
