#ifndef TIEPOINT_TESTS_CHAOS_RANK_H_
#define TIEPOINT_TESTS_CHAOS_RANK_H_

#include <string>

#include "absl/status/status.h"
#include "tiepoint/client/checkpoint.h"

namespace tiepoint::testing {

// What one process of a chaos round does.
struct RankTask {
  std::string target;
  int rank = 0;
  int world_size = 1;
  // It saves this step and the next, and then loads the latest.
  int step = 0;
  bool overwrite = false;
  bool grpc = false;
};

inline constexpr int kKeptByChaos = 3;

// With `overwrite`, all steps share a name.
std::string NameOfStep(int step, bool overwrite);

// Prints "joined", and then a line for each call: "saved", "loaded", "unknown", "corrupt" or
// "failed", the step, and the status.
void RunRank(const RankTask& task);

// Whether every element is that of the checkpoint's step.
absl::Status CheckContents(const Checkpoint& checkpoint);

}  // namespace tiepoint::testing

#endif  // TIEPOINT_TESTS_CHAOS_RANK_H_
