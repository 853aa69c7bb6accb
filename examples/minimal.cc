// Each MPI rank saves its rows of one matrix, and reads back its columns.

#include <mpi.h>

#include <cstdint>
#include <iostream>
#include <vector>

#include "tiepoint/client/mpi/mpi.h"

namespace {

absl::Status SaveAndLoad(const char* target, int64_t rank, int64_t ranks) {
  using tiepoint::DType;
  using tiepoint::Tensor;
  auto joined = tiepoint::mpi::Join(MPI_COMM_WORLD, target, {.keep_last = 3});
  if (!joined.ok()) return joined.status();
  tiepoint::Checkpointer& checkpointer = **joined;

  const tiepoint::Shape shape = {ranks, ranks};
  std::vector<float> row(ranks, static_cast<float>(rank));
  tiepoint::State state;
  state.model.Add("w", Tensor::Shard(DType::kF32, shape, {{rank, 0}, {1, ranks}}, row.data()));
  state.values = tiepoint::Value::Dict({{"epoch", tiepoint::Value::Int(2)}});
  const auto saved = checkpointer.Save("step-100", state, {.step = 100});
  if (!saved.ok()) return saved.status();

  std::vector<float> column(ranks);
  tiepoint::State wanted;
  wanted.model.Add("w", Tensor::Shard(DType::kF32, shape, {{0, rank}, {ranks, 1}}, column.data()));
  const auto loaded = checkpointer.Load("latest", wanted);
  if (!loaded.ok()) return loaded.status();
  if (rank == 0) std::cout << loaded->info.name << " ends with " << column.back() << '\n';
  return checkpointer.Close();
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const absl::Status status = SaveAndLoad(argc > 1 ? argv[1] : "checkpoints", rank, ranks);
  if (!status.ok()) std::cerr << status << '\n';
  MPI_Finalize();
  return status.ok() ? 0 : 1;
}
