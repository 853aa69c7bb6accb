// Saves a model's rows from MPI ranks through the C++ client, in turn with the disk's limit, and
// prints a line "OURS LIMIT LIMIT" of seconds for each run: the limit on two and on eight threads.
// Each line of the shapes file is "NAME ROWS COLUMNS", of a BF16 matrix.

#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <fstream>
#include <functional>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "bench/programs/disk_limit.h"
#include "tiepoint/client/mpi/mpi.h"

ABSL_FLAG(std::string, target, "", "The run to save to");
ABSL_FLAG(std::string, shapes, "", "The file of shapes");
ABSL_FLAG(std::string, scratch, "", "A file to measure the disk with");
ABSL_FLAG(int, runs, 6, "How often to save");

namespace tiepoint::bench {
namespace {

using Buffers = std::deque<std::vector<uint64_t>>;

// This rank's rows, at random or as zeros.
State Rows(int rank, int ranks, bool fill, Buffers& buffers) {
  State state;
  std::mt19937_64 random(rank);
  std::ifstream shapes(absl::GetFlag(FLAGS_shapes));
  std::string name;
  for (int64_t rows = 0, columns = 0; shapes >> name >> rows >> columns;) {
    const int64_t first = rows * rank / ranks;
    const int64_t count = (rows * (rank + 1) / ranks) - first;
    std::vector<uint64_t>& buffer = buffers.emplace_back(((count * columns) + 3) / 4);
    if (fill) std::ranges::generate(buffer, std::ref(random));
    state.model.Add(name, Tensor::Shard(DType::kBF16, {rows, columns},
                                        {{first, 0}, {count, columns}}, buffer.data()));
  }
  return state;
}

absl::Status PrintLimits(int64_t bytes) {
  const std::string path = absl::GetFlag(FLAGS_scratch);
  for (const int threads : {2, 8}) {
    sync();
    TP_ASSIGN_OR_RETURN(const absl::Duration limit, TimeDirectWrite(path, bytes, threads));
    std::cout << ' ' << absl::ToDoubleSeconds(limit);
    unlink(path.c_str());
  }
  std::cout << '\n';
  sync();
  return absl::OkStatus();
}

absl::Status Run(int rank, int ranks) {
  Buffers buffers;
  const State state = Rows(rank, ranks, /*fill=*/true, buffers);
  TP_ASSIGN_OR_RETURN(const auto checkpointer,
                      mpi::Join(MPI_COMM_WORLD, absl::GetFlag(FLAGS_target)));
  for (int left = absl::GetFlag(FLAGS_runs); left > 0; --left) {
    // As a barrier. MPI's own would spin on the cores that are being measured.
    TP_RETURN_IF_ERROR(checkpointer->Latest().status());
    const absl::Time start = absl::Now();
    TP_ASSIGN_OR_RETURN(const Info info, checkpointer->Save("timed", state));
    if (rank == 0) std::cout << absl::ToDoubleSeconds(absl::Now() - start);
    if (left == 1) {
      Buffers loaded;
      TP_RETURN_IF_ERROR(
          checkpointer->Load("timed", Rows(rank, ranks, /*fill=*/false, loaded)).status());
      if (loaded != buffers) return absl::DataLossError("the bytes came back changed");
    }
    if (rank != 0) continue;
    TP_RETURN_IF_ERROR(checkpointer->run().Delete("timed"));
    TP_RETURN_IF_ERROR(PrintLimits(info.size));
  }
  return checkpointer->Latest().status();
}

}  // namespace
}  // namespace tiepoint::bench

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  absl::ParseCommandLine(argc, argv);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const absl::Status status = tiepoint::bench::Run(rank, ranks);
  if (!status.ok()) std::cerr << status << '\n';
  MPI_Finalize();
  return status.ok() ? 0 : 1;
}
