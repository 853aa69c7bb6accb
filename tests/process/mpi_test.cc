// Real mpirun jobs, against a real daemon and without one.

#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/process.h"

namespace tiepoint::testing {
namespace {

using ::testing::HasSubstr;

std::vector<std::string> Demo(int ranks, const std::string& verb, const std::string& target,
                              const std::string& name, bool grpc = false) {
  return {"mpirun", "-n", absl::StrCat(ranks),         "examples/demo", verb,
          target,   name, grpc ? "--grpc" : "--nogrpc"};
}

TEST(MpiTest, TheSameBytesComeOutOfEveryWorldSizeTransportAndMode) {
  const TempFolder root;
  const Daemon daemon(root.path());
  std::map<std::string, std::string> first;
  for (const std::string& target : {daemon.Url("/run"), root / "run"}) {
    for (const bool grpc : {false, true}) {
      for (const int ranks : {1, 3, 8}) {
        const std::string name =
            absl::StrCat(target.starts_with("grpc") ? "daemon-" : "embedded-", grpc, "-", ranks);
        SCOPED_TRACE(name);
        Process save(Demo(ranks, "save", target, name, grpc));
        ASSERT_EQ(save.Wait(), 0) << save.err();
        EXPECT_EQ(save.err(), "");
        std::map<std::string, std::string> files = FilesIn(root / ("run/" + name));
        EXPECT_THAT(files["tiepoint.json"], HasSubstr(absl::StrCat("\"world_size\": ", ranks)));
        files.erase("tiepoint.json");
        if (first.empty()) first = files;
        EXPECT_TRUE(files == first);
      }
      Process load(Demo(5, "load", target, "latest", grpc));
      EXPECT_EQ(load.Wait(), 0) << load.err();
      EXPECT_THAT(load.out(), HasSubstr("rank 4 of 5 loaded"));
    }
  }
  EXPECT_GT(first["model.safetensors"].size(), 8 << 20);
}

TEST(MpiTest, AFlippedBitFailsTheLoadOnEveryRank) {
  const TempFolder root;
  const Daemon daemon(root.path());
  ASSERT_EQ(Process(Demo(4, "save", daemon.Url("/run"), "a")).Wait(), 0);
  FlipBit(root / "run/a/model.safetensors", 5000);
  Process load(Demo(3, "load", daemon.Url("/run"), "a"));
  EXPECT_NE(load.Wait(), 0);
  for (const char* rank : {"0", "1", "2"}) {
    EXPECT_THAT(load.err(),
                ::testing::ContainsRegex(absl::StrCat(
                    "rank ", rank, ": [^\n]*'model.safetensors'[^\n]*'layers.0.down.weight'")));
  }
}

TEST(MpiTest, TheMinimalExampleRunsOnTmpfsAndPastAProxySetting) {
  const TempFolder root("/dev/shm");
  Process example({"mpirun", "-n", "3", "examples/minimal", root.path()},
                  {"http_proxy=http://127.0.0.1:1", "grpc_proxy=http://127.0.0.1:1"});
  EXPECT_EQ(example.Wait(), 0) << example.err();
  EXPECT_EQ(example.out(), "step-100 ends with 2\n");
}

}  // namespace
}  // namespace tiepoint::testing
