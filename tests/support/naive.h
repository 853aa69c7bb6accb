#ifndef TIEPOINT_TESTS_SUPPORT_NAIVE_H_
#define TIEPOINT_TESTS_SUPPORT_NAIVE_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "tests/support/testing.h"
#include "tiepoint/shard/state.h"

namespace tiepoint::testing {

// The model that sharding is checked against. It works an element at a time, and uses none of the
// product's geometry.

// A whole tensor of a dtype of at least eight bits.
struct Whole {
  static Whole Make(Random& random, std::string name, DType dtype, Shape shape);

  std::string name;
  DType dtype = DType::kF32;
  Shape shape;
  std::string bytes;
};

int64_t Count(const Shape& size);
Box All(const Shape& shape);
Box Rows(const Shape& shape, int64_t begin, int64_t end);
// The share of `rank` when an axis is cut as PyTorch does, with empty shares at the end.
Box Chunk(const Shape& shape, int axis, int rank, int world_size);

// Indirect memory that calls a function before each access, and fails if that does.
class HookedMemory : public IndirectMemory {
 public:
  using Hook = std::function<absl::Status(int64_t offset)>;
  HookedMemory(char* data, Hook hook) : data_(data), hook_(std::move(hook)) {}
  absl::Status Read(int64_t offset, std::span<std::byte> out) override;
  absl::Status Write(int64_t offset, std::span<const std::byte> in) override;

 private:
  char* data_;
  Hook hook_;
};

// One rank's memory and the State that describes it.
class Holding {
 public:
  // A source holds the tensors' bytes. A destination holds junk until it is loaded.
  enum Role { kSource, kDestination };
  explicit Holding(Role role = kSource) : role_(role) {}

  // Allocates memory for `piece`, whose own is ignored, and adds it to `dict`, by default the
  // model. With a hook the memory is indirect. Returns the piece's first byte.
  char* Add(const Whole& whole, Piece piece, StateDict* dict = nullptr,
            const HookedMemory::Hook& hook = nullptr);
  char* Add(const Whole& whole, const Box& box) { return Add(whole, Piece{box}); }
  char* Add(const Whole& whole) { return Add(whole, All(whole.shape)); }
  char* AddFlat(const Whole& whole, int64_t begin, int64_t end) {
    return Add(whole, Piece{.box = All(whole.shape), .flat = FlatRange{begin, end}});
  }

  // For a destination: every element is right, padding is zero, and the rest is untouched.
  bool IsLoaded() const { return buffers_ == loaded_; }
  bool IsUntouched() const;
  void Scribble();

  State state;

 private:
  Role role_;
  std::deque<std::string> buffers_;
  std::deque<std::string> loaded_;
};

// Pieces without memory that cover `shape` exactly once: boxes, some padded, some cut further into
// flat ranges, and some empty.
std::vector<Piece> CutAtRandom(Random& random, const Shape& shape);
// How all ranks cut any tensor of one shape, as a framework's placements do: each axis of a random
// mesh cuts an axis of the tensor, perhaps into interleaved stripes, or replicates it, or leaves it
// to one stage. Shares may be uneven or empty. The result is each rank's boxes.
std::vector<std::vector<Box>> RuleAtRandom(Random& random, const Shape& shape, int world_size);
// Gives a piece permuted, gapped or reversed strides.
void StrideAtRandom(Random& random, Piece& piece);

}  // namespace tiepoint::testing

#endif  // TIEPOINT_TESTS_SUPPORT_NAIVE_H_
