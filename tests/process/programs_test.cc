// tiepoint and tiepointd, as a user runs them.

#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/posix.h"
#include "tests/support/process.h"
#include "tests/support/proxy.h"
#include "tiepoint/client/checkpointer.h"

namespace tiepoint::testing {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;
using Json = nlohmann::json;

// The output, and on a failure stderr as well.
std::string Tiepoint(std::vector<std::string> words, int exit_code = 0) {
  words.insert(words.begin(), "cli/tiepoint");
  Process command(words);
  EXPECT_EQ(command.Wait(), exit_code) << command.err();
  return exit_code == 0 ? command.out() : command.out() + command.err();
}

class CommandTest : public ::testing::TestWithParam<bool> {
 protected:
  CommandTest() {
    const std::string bytes(4000, 'x');
    State state;
    for (const char* name : {"embed", "head\x1b[2J"})
      state.model.Add(name, Tensor::Whole(DType::kF32, {100, 10}, bytes.data()));
    const auto checkpointer = Must(Checkpointer::Join(target_));
    EXPECT_OK(checkpointer->Save("z", state, {.step = 10, .metrics = {{"loss", 1.5}}}));
    EXPECT_OK(checkpointer->Save("a", state));
  }

  const TempFolder root_;
  const Daemon daemon_{root_.path()};
  const std::string target_ = GetParam() ? daemon_.Url("/run") : root_ / "run";
};

TEST_P(CommandTest, ListsOldestFirst) {
  EXPECT_THAT(Tiepoint({"ls", target_}),
              ContainsRegex("NAME +STEP +TIME +SIZE +RANKS +TIES +PIN +METRICS\nz +10 +20.* 8.1. "
                            "kB +1 +1 +loss=1.5\na +- "));
  EXPECT_THAT(Tiepoint({"ls", daemon_.Url()}), ContainsRegex("\nrun +2 .* a .*\ntotal of 1 run"));
  const Json listed = Json::parse(Tiepoint({"ls", target_ + "/", "--json"}));
  ASSERT_EQ(listed.size(), 2);
  EXPECT_EQ(listed[0]["metrics"]["loss"], 1.5);
  EXPECT_EQ(listed[1]["path"], root_ / "run/a");
  EXPECT_TRUE(listed[1]["step"].is_null());
}

TEST_P(CommandTest, ShowsTensorsTiesAndFilesWithoutObeyingTheirNames) {
  const std::string shown = Tiepoint({"show", target_ + "/latest"});
  EXPECT_THAT(shown, ContainsRegex("embed +F32 +\\[100, 10\\] +4 kB +model.safetensors"));
  EXPECT_THAT(shown, HasSubstr("head\\x1b[2J"));
  EXPECT_THAT(shown, Not(HasSubstr("\x1b")));
  const Json json = Json::parse(Tiepoint({"--json", "show", target_ + "/z/"}));
  EXPECT_EQ(json["ties"][0]["names"], Json({"embed", "head\x1b[2J"}));
  EXPECT_EQ(json["tensors"][1]["kept_name"], "embed");
}

TEST_P(CommandTest, VerifiesPinsAndRemoves) {
  EXPECT_EQ(Tiepoint({"verify", target_ + "/z"}), "verified z\n");
  FlipBit(root_ / "run/z/model.safetensors", 5000);
  EXPECT_THAT(Tiepoint({"verify", target_ + "/z"}, 1),
              ContainsRegex("model.safetensors.*tensor 'embed'"));
  EXPECT_EQ(Tiepoint({"pin", target_ + "/latest"}), "pinned a\n");
  EXPECT_THAT(Tiepoint({"ls", target_}), HasSubstr("pinned"));
  EXPECT_THAT(Tiepoint({"rm", target_ + "/a"}, 1), HasSubstr("unpin it first"));
  EXPECT_EQ(Tiepoint({"unpin", target_ + "/a"}), "unpinned a\n");
  EXPECT_EQ(Tiepoint({"rm", target_ + "/a"}), "deleted a\n");
  EXPECT_THAT(Tiepoint({"rm", target_ + "/a", "--json"}, 1), HasSubstr("NOT_FOUND"));
  EXPECT_THAT(NamesIn(root_ / "run"), ::testing::ElementsAre(".tiepoint", "z"));
}

INSTANTIATE_TEST_SUITE_P(ThroughDaemon, CommandTest, ::testing::Bool());

TEST(ProgramsTest, WrongUsageExitsWithTwo) {
  const TempFolder root;
  const Daemon daemon(root.path());
  Tiepoint({}, 2);
  Tiepoint({"ls"}, 2);
  Tiepoint({"frobnicate", "x"}, 2);
  EXPECT_THAT(Tiepoint({"ls", "ftp://x"}, 2), HasSubstr("neither a folder nor"));
  EXPECT_THAT(Tiepoint({"show", daemon.Url("/run")}, 2), HasSubstr("names no checkpoint"));
  EXPECT_THAT(Tiepoint({"status", root.path()}), HasSubstr("no save is under way"));
  EXPECT_THAT(Tiepoint({"ls", root / "typo"}, 1), HasSubstr("no folder"));
  EXPECT_EQ(Tiepoint({"status", daemon.Url(), "--json"}), "[]\n");
}

TEST(ProgramsTest, TheDaemonRefusesToStartUnsafely) {
  const TempFolder root;
  const Daemon first(root.path());
  const auto expect_refusal = [&](const std::string& option, int exit_code,
                                  const std::string& phrase) {
    Process daemon({"server/tiepointd", "--root", root.path(), option});
    EXPECT_EQ(daemon.Wait(), exit_code);
    EXPECT_THAT(daemon.err(), HasSubstr(phrase));
  };
  expect_refusal("--listen=" + first.address(), 1, "cannot listen on " + first.address());
  expect_refusal("--listen=0.0.0.0:0", 2, "TIEPOINT_TOKEN");
  expect_refusal("--listen=7461", 2, "HOST:PORT");
  expect_refusal("--memory=1MiB", 2, "at least");
  expect_refusal("--keep-last=0", 2, "--keep-last");
  expect_refusal("--keep-best=1", 2, "--best-metric");
  expect_refusal("--token-file=/dev/null", 1, "/dev/null");
}

TEST(ProgramsTest, TheDaemonLogsAndCountsEachSaveAndKnowsTheLastCommitAfterARestart) {
  const TempFolder root;
  const std::string metrics = absl::StrCat("127.0.0.1:", SparePort());
  const auto scrape = [&] {
    Process get({"python", "-c",
                 "import http.client, sys; c = http.client.HTTPConnection(sys.argv[1]); "
                 "c.request('GET', '/metrics'); print(c.getresponse().read().decode())",
                 metrics});
    EXPECT_EQ(get.Wait(), 0) << get.err();
    return get.out();
  };
  const std::string run = R"({run="a\"} 1\\"})";
  {
    const Daemon daemon(root.path(), {"--metrics", metrics});
    const auto checkpointer = Must(Checkpointer::Join(daemon.Url("/a\"} 1\\")));
    const Info info = Must(checkpointer->Save("x", {}));
    EXPECT_FALSE(checkpointer->Save("x", {}).ok());
    EXPECT_OK(checkpointer->Latest());
    EXPECT_THAT(
        scrape(),
        ::testing::AllOf(HasSubstr("tiepoint_saves_total" + run + " 1"),
                         HasSubstr(absl::StrCat("tiepoint_saved_bytes_total", run, " ", info.size)),
                         HasSubstr("tiepoint_save_duration_seconds_count" + run + " 1"),
                         ContainsRegex("failures_total.cause=.already_exists.*. 1\n")));
    EXPECT_THAT(
        daemon.err(),
        ContainsRegex("\\] saved .*/x' from 1 ranks in [^\n]*\n[^\n]*did not save .*exists"));
  }
  const Daemon next(root.path(), {"--metrics", metrics});
  EXPECT_TRUE(Eventually([&] {
    return scrape().find("tiepoint_last_commit_age_seconds" + run) != std::string::npos;
  }));
}

// Checks each stretch as it is loaded, so that the test needs no second copy in memory.
class Comparer : public IndirectMemory {
 public:
  explicit Comparer(std::span<const std::byte> expected) : expected_(expected) {}
  absl::Status Read(int64_t /*offset*/, std::span<std::byte> /*out*/) override {
    return absl::UnimplementedError("it is only loaded into");
  }
  absl::Status Write(int64_t offset, std::span<const std::byte> in) override {
    if (std::memcmp(in.data(), &expected_[offset], in.size()) == 0) equal += std::ssize(in);
    return absl::OkStatus();
  }

  std::atomic<int64_t> equal = 0;

 private:
  std::span<const std::byte> expected_;
};

TEST(ProgramsTest, ATensorOfMoreThanTwoToThe32ElementsStaysWithinTheMemoryBudget) {
  constexpr int64_t kElements = (int64_t{1} << 32) + 5;
  // Pages that are never written take no memory.
  const Mapping tensor = Must(Mapping::Create(kElements));
  madvise(tensor.bytes().data(), kElements, MADV_NOHUGEPAGE);
  for (int64_t at = kElements - 1; at >= 0; at -= at > kElements - 10 ? 1 : 999'983) {
    tensor.bytes()[at] = static_cast<std::byte>((at % 251) + 1);
  }
  const TempFolder root;
  const Daemon daemon(root.path(), {"--memory", "32MiB"});
  for (const Transport transport : {Transport::kAuto, Transport::kGrpc}) {
    const auto checkpointer =
        Must(Checkpointer::Join(daemon.Url("/run"), {.connect = {.transport = transport}}));
    State state;
    state.model.Add("huge", Tensor::Whole(DType::kU8, {kElements}, tensor.bytes().data()));
    ASSERT_OK(checkpointer->Save("a", state));
    const auto comparer = std::make_shared<Comparer>(tensor.bytes());
    state.model.tensors[0].second.pieces[0].memory = Memory(comparer);
    ASSERT_OK(checkpointer->Load("a", state));
    EXPECT_EQ(comparer->equal, kElements);
    ASSERT_OK(checkpointer->run().Delete("a"));
  }
  EXPECT_THAT(daemon.PeakResidentBytes(),
              ::testing::AllOf(::testing::Gt(0), ::testing::Lt((32 + 100) << 20)));
}

}  // namespace
}  // namespace tiepoint::testing
