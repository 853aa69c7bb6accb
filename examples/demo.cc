// An MPI program that saves a model in a mix of shardings, or loads it in another and compares
// every byte. `./dev demo` runs it.
//
//   mpirun -n RANKS demo save|load TARGET NAME [--model FOLDER] [--grpc]

#include <mpi.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "examples/demo_model.h"
#include "shard/geometry/geometry.h"
#include "shard/geometry/runs.h"
#include "tiepoint/client/mpi/mpi.h"

ABSL_FLAG(std::string, model, "",
          "A folder of safetensors weights to use instead of the small model");
ABSL_FLAG(bool, grpc, false, "Send every byte over gRPC");

namespace tiepoint::demo {
namespace {

// A second name for the largest matrix, as a language model's head is for its embedding.
constexpr const char* kAlias = "tied_head.weight";

struct RankInWorld {
  int rank = 0;
  int world_size = 1;
};

FlatRange ShareOf(int64_t length, RankInWorld place) {
  return {length * place.rank / place.world_size, length * (place.rank + 1) / place.world_size};
}

// A view of one rank's share of the weight. By `turn`, it is cut by rows, by columns or flat.
Piece Cut(const Weight& weight, size_t turn, RankInWorld place) {
  Piece piece = Tensor::Whole(weight.dtype, weight.shape, weight.data).pieces[0];
  const int64_t unit = BitWidth(weight.dtype) / 8;
  if (weight.shape.empty() || unit == 0) return piece;  // Every rank has a replica.
  if (turn % 3 == 2) {
    const FlatRange share = ShareOf(Volume(weight.shape), place);
    piece.flat = share;
    piece.memory = weight.data + (share.begin * unit);
    return piece;
  }
  const size_t axis = turn % 3 == 0 ? 0 : weight.shape.size() - 1;
  const FlatRange share = ShareOf(weight.shape[axis], place);
  piece.box.offset[axis] = share.begin;
  piece.box.size[axis] = share.end - share.begin;
  piece.strides = RowMajorStrides(weight.shape, 1);
  piece.memory = weight.data + (share.begin * piece.strides[axis] * unit);
  return piece;
}

const Weight& Largest(const Model& model) {
  return *std::ranges::max_element(model.weights, {},
                                   [](const Weight& w) { return Volume(w.shape); });
}

absl::Status Save(Checkpointer& checkpointer, const std::string& name, const Model& model,
                  RankInWorld place) {
  // The last of several ranks holds nothing.
  const RankInWorld holder{place.rank, std::max(place.world_size - 1, 1)};
  const Weight& tied = Largest(model);
  State state;
  for (size_t i = 0; i < model.weights.size() && holder.rank < holder.world_size; ++i) {
    const Weight& weight = model.weights[i];
    if (&weight != &tied)
      state.model.Add(weight.name, {weight.dtype, weight.shape, {Cut(weight, i, holder)}});
  }
  // As the first and the last stage of a pipeline do, two ranks each hold all of the tied matrix.
  if (holder.rank == 0) {
    state.model.Add(tied.name, Tensor::Whole(tied.dtype, tied.shape, tied.data));
    state.model.ties.push_back({{tied.name, kAlias}});
    state.files = model.files;
  }
  if (holder.rank == holder.world_size - 1)
    state.model.Add(kAlias, Tensor::Whole(tied.dtype, tied.shape, tied.data));

  TP_ASSIGN_OR_RETURN(const Info info,
                      checkpointer.Save(name, state, {.step = 1, .overwrite = true}));
  if (place.rank == 0) {
    std::cout << "saved " << model.weights.size() << " tensors, " << FormatBytes(info.size)
              << ", from " << place.world_size << " ranks\n";
  }
  return absl::OkStatus();
}

// The bytes of a view that Cut has made, packed.
std::string Expected(const Weight& weight, const Piece& view) {
  const int bits = BitWidth(weight.dtype);
  const auto* first = reinterpret_cast<const char*>(view.memory.address);
  const int64_t count = view.flat ? view.flat->end - view.flat->begin : Volume(view.box.size);
  if (view.strides.empty() || count == 0 || view.box.size.back() == weight.shape.back()) {
    return {first, static_cast<size_t>(count * bits / 8)};
  }
  std::string bytes;
  for (int64_t row = 0; row < count / view.box.size.back(); ++row) {
    bytes.append(first + (row * weight.shape.back() * bits / 8), view.box.size.back() * bits / 8);
  }
  return bytes;
}

absl::Status Load(Checkpointer& checkpointer, const std::string& name, Model model,
                  RankInWorld place) {
  model.weights.emplace_back(Weight(Largest(model))).name = kAlias;
  State state;
  std::deque<std::string> buffers;
  for (size_t i = 0; i < model.weights.size(); ++i) {
    const Weight& weight = model.weights[i];
    Piece piece = Cut(weight, i + 1, place);
    piece.memory = buffers.emplace_back(Expected(weight, piece).size(), '\xff').data();
    piece.strides.clear();
    state.model.Add(weight.name, {weight.dtype, weight.shape, {piece}});
  }
  TP_RETURN_IF_ERROR(checkpointer.Load(name, state).status());

  int64_t compared = 0;
  for (size_t i = 0; i < model.weights.size(); ++i) {
    const Weight& weight = model.weights[i];
    if (buffers[i] != Expected(weight, Cut(weight, i + 1, place))) {
      return absl::DataLossError(absl::StrCat(Quote(weight.name), " came back changed"));
    }
    compared += std::ssize(buffers[i]);
  }
  std::cout << absl::StrCat("rank ", place.rank, " of ", place.world_size, " loaded ", compared,
                            " bytes, all equal to the original\n");
  return absl::OkStatus();
}

absl::Status Run(const std::vector<std::string>& words, RankInWorld place) {
  if (words.size() != 4 || (words[1] != "save" && words[1] != "load")) {
    return absl::InvalidArgumentError(
        "usage: demo save|load TARGET NAME [--model FOLDER] [--grpc]");
  }
  const std::string folder = absl::GetFlag(FLAGS_model);
  TP_ASSIGN_OR_RETURN(Model model, folder.empty() ? Model::Small() : Model::FromFolder(folder));
  JobOptions options;
  options.connect.transport = absl::GetFlag(FLAGS_grpc) ? Transport::kGrpc : Transport::kAuto;
  TP_ASSIGN_OR_RETURN(const auto checkpointer, mpi::Join(MPI_COMM_WORLD, words[2], options));
  TP_RETURN_IF_ERROR(words[1] == "save" ? Save(*checkpointer, words[3], model, place)
                                        : Load(*checkpointer, words[3], std::move(model), place));
  return checkpointer->Close();
}

}  // namespace
}  // namespace tiepoint::demo

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const std::vector<char*> words = absl::ParseCommandLine(argc, argv);
  tiepoint::demo::RankInWorld place;
  MPI_Comm_rank(MPI_COMM_WORLD, &place.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &place.world_size);
  const absl::Status status = tiepoint::demo::Run({words.begin(), words.end()}, place);
  if (!status.ok()) std::cerr << absl::StrCat("rank ", place.rank, ": ", status.message(), "\n");
  MPI_Finalize();
  return status.ok() ? 0 : 1;
}
