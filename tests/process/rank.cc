// One rank as a process of its own, for tests that kill or freeze it. It saves its rows of a
// tensor whose bytes all equal --fill, and prints the outcome.

#include <csignal>
#include <cstring>
#include <iostream>
#include <memory>
#include <span>
#include <string>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "base/status_macros.h"
#include "tiepoint/client/checkpointer.h"

ABSL_FLAG(std::string, target, "", "The run");
ABSL_FLAG(std::string, name, "step-20", "The checkpoint");
ABSL_FLAG(int, rank, 0, "This rank");
ABSL_FLAG(int, world_size, 1, "The number of ranks");
ABSL_FLAG(int, fill, 1, "The value of every byte");
ABSL_FLAG(int, signal, 0, "Raised when the rank is half way through sending");
ABSL_FLAG(bool, grpc, false, "Turns shared memory off");
ABSL_FLAG(absl::Duration, timeout, absl::Minutes(10), "The longest time without progress");

namespace tiepoint {
namespace {

constexpr int64_t kRowBytes = 12 << 20;

class Row : public IndirectMemory {
 public:
  absl::Status Read(int64_t offset, std::span<std::byte> out) override {
    if (offset >= kRowBytes / 2 && signal_ != 0) std::raise(std::exchange(signal_, 0));
    std::memset(out.data(), absl::GetFlag(FLAGS_fill), out.size());
    return absl::OkStatus();
  }
  absl::Status Write(int64_t /*offset*/, std::span<const std::byte> /*in*/) override {
    return absl::UnimplementedError("it only saves");
  }

 private:
  int signal_ = absl::GetFlag(FLAGS_signal);
};

absl::Status Save() {
  JobOptions options{absl::GetFlag(FLAGS_rank), absl::GetFlag(FLAGS_world_size)};
  options.connect = {absl::GetFlag(FLAGS_timeout),
                     absl::GetFlag(FLAGS_grpc) ? Transport::kGrpc : Transport::kAuto};
  TP_ASSIGN_OR_RETURN(const auto checkpointer,
                      Checkpointer::Join(absl::GetFlag(FLAGS_target), options));
  State state;
  state.model.Add(
      "w", Tensor::Shard(DType::kU8, {options.world_size, kRowBytes},
                         {{options.rank, 0}, {1, kRowBytes}}, Memory(std::make_shared<Row>())));
  return checkpointer->Save(absl::GetFlag(FLAGS_name), state).status();
}

}  // namespace
}  // namespace tiepoint

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  const absl::Status status = tiepoint::Save();
  std::cout << status << '\n';
  return status.ok() ? 0 : 1;
}
