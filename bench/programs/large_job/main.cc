// Declared ranks and discarding writers save a large job through a real coordinator, several times,
// at the pace of a given store. What it commits is a whole checkpoint of zeros in sparse files.
//
// For each save it prints a line: its seconds, the store's alone, the coordinator's CPU seconds,
// the bytes, the windows, and the most writers that one rank is to attach to.

#include <sys/types.h>

#include <algorithm>
#include <cstdint>
#include <ctime>
#include <deque>
#include <iostream>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "bench/programs/large_job/declared_rank.h"
#include "bench/programs/large_job/discarding_writer.h"
#include "rpc/process_setup.h"
#include "shard/geometry/checksum.h"
#include "store/open_storage.h"
#include "tiepoint/client/run_client.h"

ABSL_FLAG(std::string, coordinator, "", "HOST:PORT of a daemon with --coordinate-only");
ABSL_FLAG(pid_t, pid, 0, "That daemon's process");
ABSL_FLAG(std::string, root, "", "Its folder, on a tmpfs without a limit");
ABSL_FLAG(int, ranks, 16'384, "The number of ranks");
ABSL_FLAG(int, saves, 2, "How often to save");
ABSL_FLAG(double, rate, 100e9, "The store's bytes a second");

namespace tiepoint::bench {
namespace {

double CoordinatorsCpuSeconds() {
  clockid_t clock = 0;
  timespec time{};
  QCHECK(clock_getcpuclockid(absl::GetFlag(FLAGS_pid), &clock) == 0 &&
         clock_gettime(clock, &time) == 0);
  return absl::ToDoubleSeconds(absl::DurationFromTimespec(time));
}

class Job {
 public:
  Job(const Connection& coordinator, Storage& storage, int world_size) {
    // A few at a time, as the listening socket's queue is short.
    for (int rank = 0; rank < world_size; ++rank) {
      if (rank % kRanksOnAHost == 0)
        writers_.emplace_back(coordinator, storage, rank / kRanksOnAHost);
      ranks_.emplace_back(coordinator, rank, world_size);
      if (rank % 256 != 255 && rank != world_size - 1) continue;
      while (!std::ranges::all_of(writers_, &DiscardingWriter::is_enlisted) ||
             !std::ranges::all_of(ranks_, &DeclaredRank::has_joined)) {
        Advance(0);
      }
    }
  }

  void Save(const std::string& name) {
    const absl::Time start = absl::Now();
    const double cpu = CoordinatorsCpuSeconds();
    for (DeclaredRank& rank : ranks_) rank.BeginSave(name);
    while (!std::ranges::all_of(ranks_, &DeclaredRank::is_assigned)) Advance(0);
    // The plans were sent before the assignments.
    while (std::ranges::any_of(writers_,
                               [](const auto& one) { return one.is_busy() && one.bytes() == 0; }))
      Advance(0);
    int64_t bytes = 0;
    int64_t windows = 0;
    for (const DiscardingWriter& writer : writers_) {
      bytes += writer.bytes();
      windows += writer.windows();
    }
    const double in_store = static_cast<double>(bytes) / absl::GetFlag(FLAGS_rate);
    const absl::Time began = absl::Now();
    while (!std::ranges::all_of(ranks_, &DeclaredRank::has_verdict))
      Advance(absl::ToDoubleSeconds(absl::Now() - began) / in_store);
    std::cout << absl::ToDoubleSeconds(absl::Now() - start) << ' ' << in_store << ' '
              << CoordinatorsCpuSeconds() - cpu << ' ' << bytes << ' ' << windows << ' '
              << std::ranges::max_element(ranks_, {}, &DeclaredRank::writers)->writers() << '\n';
  }

 private:
  void Advance(double part) {
    for (DiscardingWriter& writer : writers_) writer.Advance(part);
    for (DeclaredRank& rank : ranks_) rank.Advance(part >= 1);
    absl::SleepFor(absl::Milliseconds(30));
  }

  std::deque<DiscardingWriter> writers_;
  std::deque<DeclaredRank> ranks_;
};

// Every tensor has the checksum of zeros, and a row of each passes its blocks' checksums.
void CheckLatest(const std::string& run) {
  const auto client = RunClient::Connect(run);
  QCHECK_OK(client);
  const auto checkpoint = client->Open("latest");
  QCHECK_OK(checkpoint);
  for (int64_t number = 0; const TensorInfo& tensor : checkpoint->tensors()) {
    QCHECK_EQ(DigestOfChecksum(tensor.checksum, tensor.size), 0) << tensor.name;
    std::vector<char> row(tensor.size / tensor.shape[0], 1);
    const Box box{{++number * 997 % tensor.shape[0], 0}, {1, tensor.shape[1]}};
    State state;
    (tensor.part.empty() ? state.model : state.tensors)
        .Add(tensor.name, Tensor::Shard(tensor.dtype, tensor.shape, box, row.data()));
    QCHECK_OK(checkpoint->Read(state));
    QCHECK_EQ(std::ranges::count(row, 0), std::ssize(row));
  }
}

}  // namespace
}  // namespace tiepoint::bench

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  QCHECK_OK(tiepoint::AllowConnectionsFrom(absl::GetFlag(FLAGS_ranks), /*takes_data=*/false));
  const auto address = tiepoint::Address::Parse(absl::GetFlag(FLAGS_coordinator));
  QCHECK_OK(address);
  const auto coordinator = tiepoint::Connection::To(*address, "the coordinator", "");
  QCHECK_OK(coordinator);
  const auto storage = tiepoint::OpenStorage(absl::GetFlag(FLAGS_root));
  QCHECK_OK(storage);
  tiepoint::bench::Job job(*coordinator, **storage, absl::GetFlag(FLAGS_ranks));
  for (int save = 0; save < absl::GetFlag(FLAGS_saves); ++save)
    job.Save(absl::StrCat("step-", save));
  tiepoint::bench::CheckLatest(absl::GetFlag(FLAGS_root) + "/run");
}
