// Runs jobs of real processes under random faults, and checks the promises after each. It starts
// itself again as each rank. The seed fixes the faults, though not the instants at which they land.

#include <sys/mount.h>

#include <atomic>
#include <cstdint>
#include <iostream>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "base/random_id.h"
#include "tests/chaos/lane.h"
#include "tests/chaos/rank.h"

ABSL_FLAG(int, rounds, 1000, "Jobs, each under one fault");
ABSL_FLAG(uint64_t, seed, 1, "Of the faults");
ABSL_FLAG(int, lanes, 8, "How many run side by side, each on a store of its own");
ABSL_FLAG(std::string, bucket, "", "Use this s3:// address instead of folders");
ABSL_FLAG(bool, mount, false, "Give half the lanes a small file system to fill");
ABSL_FLAG(std::string, target, "", "Be a rank of this run, as the following say");
ABSL_FLAG(int, rank, 0, "");
ABSL_FLAG(int, world_size, 1, "");
ABSL_FLAG(int, step, 0, "");
ABSL_FLAG(bool, overwrite, false, "");
ABSL_FLAG(bool, grpc, false, "");

namespace tiepoint::testing {
namespace {

struct Tally {
  int rounds = 0;
  int in_time = 0;
  int succeeded = 0;
};

class Chaos {
 public:
  int Run() {
    {
      std::vector<std::jthread> lanes(absl::GetFlag(FLAGS_lanes));
      for (int number = 0; std::jthread& lane : lanes)
        lane = std::jthread(&Chaos::RunLane, this, number++);
    }
    std::cout << absl::StrFormat("%-36s %6s %10s %12s\n", "fault", "rounds", "in mid-job",
                                 "job went on");
    for (const auto& [fault, tally] : tallies_) {
      std::cout << absl::StrFormat("%-36s %6d %10d %12d\n", fault, tally.rounds, tally.in_time,
                                   tally.succeeded);
    }
    std::cout << (broken_ ? "a promise was broken" : "every promise held") << ", with the seed "
              << absl::GetFlag(FLAGS_seed) << '\n';
    return broken_ ? 1 : 0;
  }

 private:
  void RunLane(int number) {
    const TempFolder folder;
    const std::string bucket = absl::GetFlag(FLAGS_bucket);
    const bool small = absl::GetFlag(FLAGS_mount) && number % 2 == 1 &&
                       mount("small", folder.path().c_str(), "tmpfs", 0, "size=160m") == 0;
    {
      Lane lane(bucket.empty() ? folder.path() : JoinPath(bucket, RandomId()),
                number % 4 < 2 ? 0 : 1, small, (absl::GetFlag(FLAGS_seed) * 1000) + number);
      for (int i = number; i < absl::GetFlag(FLAGS_rounds) && !broken_;
           i += absl::GetFlag(FLAGS_lanes))
        Count(lane.Run());
    }
    if (small) umount2(folder.path().c_str(), MNT_DETACH);
  }

  void Count(const absl::StatusOr<Round>& round) {
    const absl::MutexLock lock(mutex_);
    if (!round.ok()) {
      broken_ = true;
      std::cout << round.status().message() << '\n';
      return;
    }
    for (Tally* tally : {&tallies_[round->fault], &tallies_["~ all"]}) {
      ++tally->rounds;
      tally->in_time += round->struck_in_time ? 1 : 0;
      tally->succeeded += round->all_succeeded ? 1 : 0;
    }
  }

  absl::Mutex mutex_;
  std::map<std::string, Tally> tallies_;
  std::atomic<bool> broken_ = false;
};

}  // namespace
}  // namespace tiepoint::testing

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  if (absl::GetFlag(FLAGS_target).empty()) return tiepoint::testing::Chaos().Run();
  tiepoint::testing::RunRank({absl::GetFlag(FLAGS_target), absl::GetFlag(FLAGS_rank),
                              absl::GetFlag(FLAGS_world_size), absl::GetFlag(FLAGS_step),
                              absl::GetFlag(FLAGS_overwrite), absl::GetFlag(FLAGS_grpc)});
}
