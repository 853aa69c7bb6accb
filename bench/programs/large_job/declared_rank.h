#ifndef TIEPOINT_BENCH_PROGRAMS_LARGE_JOB_DECLARED_RANK_H_
#define TIEPOINT_BENCH_PROGRAMS_LARGE_JOB_DECLARED_RANK_H_

#include <cstdint>
#include <optional>
#include <string>

#include "client/session/coordinator_stream.h"
#include "rpc/connection.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint::bench {

inline constexpr int kRanksOnAHost = 8;

// A rank that says to the coordinator all that a real one does, and has no bytes. It holds one row
// of each tensor of a model that has Llama 405B's size on 16,384 ranks, with its optimizer's state.
class DeclaredRank {
 public:
  DeclaredRank(const Connection& coordinator, int rank, int world_size);

  void BeginSave(const std::string& name);
  // Answers what has come. It reports once `is_written`. A failure ends the program.
  void Advance(bool is_written);

  bool has_joined() const { return stream_.connected(); }
  bool is_assigned() const { return attempt_.has_value(); }
  bool has_verdict() const { return has_verdict_; }
  int64_t writers() const { return writers_; }

 private:
  TrainerState trainer_;
  CoordinatorStream stream_;
  std::string boxes_;
  const std::string* outline_;
  std::optional<std::string> attempt_;
  int64_t writers_ = 0;
  bool has_reported_ = false;
  bool has_verdict_ = false;
};

}  // namespace tiepoint::bench

#endif  // TIEPOINT_BENCH_PROGRAMS_LARGE_JOB_DECLARED_RANK_H_
