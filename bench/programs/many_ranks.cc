// Many light ranks, each a thread with its own connections, save one row each of many small tensors
// through a daemon: every layout twice, so that the second save can use the first one's plan.
// Prints the seconds that each save took, one a line.

#include <sys/resource.h>

#include <barrier>
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/parallel.h"
#include "tiepoint/client/checkpointer.h"

ABSL_FLAG(std::string, target, "", "The run to save to");
ABSL_FLAG(int, ranks, 1024, "The number of ranks");
ABSL_FLAG(int, tensors, 1000, "The tensors on each");
ABSL_FLAG(int, layouts, 1, "How many layouts to save");

namespace tiepoint::bench {
namespace {

constexpr int64_t kColumns = 4;

// A failure ends the program, since the other threads would wait at the barrier for ever.
void RunRank(int rank, std::barrier<>& all) {
  const int ranks = absl::GetFlag(FLAGS_ranks);
  const int tensors = absl::GetFlag(FLAGS_tensors);
  const auto checkpointer = Checkpointer::Join(absl::GetFlag(FLAGS_target),
                                               {.rank = rank, .world_size = ranks, .keep_last = 1});
  QCHECK_OK(checkpointer);
  const std::vector<int32_t> memory(tensors * kColumns, rank);
  for (int layout = 0; layout < absl::GetFlag(FLAGS_layouts); ++layout) {
    State state;
    for (int i = 0; i < tensors; ++i) {
      state.model.Add(absl::StrCat("model", layout, ".layers.", i, ".mlp.weight"),
                      Tensor::Shard(DType::kI32, {ranks, kColumns}, {{rank, 0}, {1, kColumns}},
                                    &memory[i * kColumns]));
    }
    for (const char* name : {"new", "repeated"}) {
      all.arrive_and_wait();
      const absl::Time start = absl::Now();
      QCHECK_OK((*checkpointer)->Save(name, state));
      if (rank == 0) std::cout << absl::ToDoubleSeconds(absl::Now() - start) << '\n';
    }
  }
  if (rank != 0) return;
  const auto checkpoint = (*checkpointer)->run().Open("latest");
  QCHECK_OK(checkpoint);
  std::vector<int32_t> whole(ranks * kColumns);
  State last;
  last.model.Add(checkpoint->tensors().back().name,
                 Tensor::Whole(DType::kI32, {ranks, kColumns}, whole.data()));
  QCHECK_OK(checkpoint->Read(last));
  for (int64_t i = 0; i < std::ssize(whole); ++i) QCHECK_EQ(whole[i], i / kColumns);
}

}  // namespace
}  // namespace tiepoint::bench

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  const int ranks = absl::GetFlag(FLAGS_ranks);
  std::barrier all(ranks);
  QCHECK_OK(tiepoint::ParallelFor(ranks, ranks, [&](size_t rank, int) {
    tiepoint::bench::RunRank(static_cast<int>(rank), all);
    return absl::OkStatus();
  }));
}
