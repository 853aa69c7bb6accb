#ifndef TIEPOINT_TESTS_SUPPORT_SERVICE_FIXTURE_H_
#define TIEPOINT_TESTS_SUPPORT_SERVICE_FIXTURE_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/server.h"
#include "tests/support/naive.h"
#include "tests/support/testing.h"
#include "tiepoint/client/checkpointer.h"

namespace tiepoint::testing {

using Code = absl::StatusCode;

// Calls work(rank) for each rank, each on a thread of its own.
void OnThreads(int world_size, const std::function<void(int)>& work);

// A real server on loopback, whose ranks are threads. Its blocks and windows are tiny, so that
// small tensors cross many of their boundaries.
class ServiceTest : public ::testing::Test {
 protected:
  ServiceTest();

  // Starts the server, again if need be, with `server_options_`.
  void Restart();
  std::string Daemon() const { return "grpc://" + server_->address().ToString(); }
  std::string Target() const { return Daemon() + "/run"; }
  std::string PathOf(const std::string& name) const { return root_ / ("run/" + name); }
  RunClient Client() const { return Must(RunClient::Connect(Target(), job_options_.connect)); }
  std::vector<std::string> Listed() const;
  // What jobs and clients with `job_options_` have been told since the last call.
  std::vector<std::string> TakeWarnings();

  // Joins a new job on each rank's thread, and closes it after `work`.
  void RunJob(int world_size, const std::function<void(int, Checkpointer&)>& work);

  // Each is a job with a rank for each holding. All ranks must get the same code and kind, and the
  // result is rank 0's.
  absl::StatusOr<Info> Save(const std::string& name, const std::vector<Holding>& ranks,
                            const SaveOptions& options = {});
  absl::StatusOr<Loaded> Load(const std::string& name, const std::vector<Holding>& ranks,
                              const LoadOptions& options = {});

  // Saves on one rank.
  absl::StatusOr<Info> SaveWhole(const std::string& name, const std::vector<Whole>& tensors,
                                 const SaveOptions& options = {});

  // Expects every rank's save to fail as the matcher says, and nothing to be left or harmed.
  void ExpectRefused(const std::vector<Holding>& ranks,
                     const ::testing::Matcher<absl::Status>& matcher);
  // Expects the tensors to load, cut by rows, on each of these numbers of ranks.
  void ExpectLoads(const std::string& name, const std::vector<Whole>& tensors,
                   const std::vector<int>& world_sizes);
  // Expects the folder's own safetensors files to hold exactly these tensors.
  void ExpectStored(const std::string& name, const std::vector<Whole>& tensors) const;
  void ExpectNoLeftovers() const;

  Whole Make(const std::string& name, const Shape& shape, DType dtype = DType::kF32) {
    return Whole::Make(random_, name, dtype, shape);
  }
  static std::vector<Holding> Destinations(int world_size) {
    return {static_cast<size_t>(world_size), Holding(Holding::kDestination)};
  }

  absl::Mutex warnings_mutex_;
  std::vector<std::string> warnings_;
  Random random_;
  TempFolder root_;
  ServerOptions server_options_;
  JobOptions job_options_;
  std::unique_ptr<Server> server_;
};

}  // namespace tiepoint::testing

#endif  // TIEPOINT_TESTS_SUPPORT_SERVICE_FIXTURE_H_
