#ifndef TIEPOINT_TESTS_CHAOS_LANE_H_
#define TIEPOINT_TESTS_CHAOS_LANE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "store/storage.h"
#include "tests/support/process.h"
#include "tests/support/proxy.h"

namespace tiepoint::testing {

// How a round went, if no promise was broken.
struct Round {
  std::string fault;
  bool struck_in_time = false;  // before the ranks had ended
  bool all_succeeded = false;
};

// One store with its daemons, on which jobs run one after another, each under one random fault.
class Lane {
 public:
  // `can_fill` says that `root` is a small file system of its own.
  Lane(std::string root, int writers, bool can_fill, uint64_t seed);

  // A failure names the promise that was broken.
  absl::StatusOr<Round> Run();

 private:
  int Between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }
  void Pause(int most_ms);
  std::unique_ptr<Daemon> Start(int writer);
  void Launch(bool overwrite);
  std::string Strike();
  absl::Status Judge(bool overwrite, Round& round);
  absl::Status CheckNothingIsLeft();
  std::string Transcript() const;

  const std::string root_;
  const bool can_fill_;
  const std::shared_ptr<Storage> storage_;
  const int port_ = SparePort();
  std::mt19937_64 random_;
  Proxy proxy_{port_};
  // The coordinator, and then its further writers.
  std::vector<std::unique_ptr<Daemon>> daemons_;
  std::vector<std::unique_ptr<Process>> ranks_;
  int step_ = 0;
  absl::Duration usual_length_ = absl::Milliseconds(300);
  // By step, those that have not been superseded as far as is known.
  std::map<int, std::string> acknowledged_;
  std::set<std::string> checked_ids_;
};

}  // namespace tiepoint::testing

#endif  // TIEPOINT_TESTS_CHAOS_LANE_H_
