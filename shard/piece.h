#ifndef TIEPOINT_SHARD_PIECE_H_
#define TIEPOINT_SHARD_PIECE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "tiepoint/shard/dtype.h"

namespace tiepoint {

// One number for each axis. Empty for a scalar.
using Shape = absl::InlinedVector<int64_t, 4>;

// The elements from `offset`, `size` long on each axis.
struct Box {
  Shape offset;
  Shape size;

  friend bool operator==(const Box&, const Box&) = default;
};

// The elements [begin, end) of a box, counted in row-major order.
struct FlatRange {
  int64_t begin = 0;
  int64_t end = 0;
};

// Memory that the CPU cannot address, such as a GPU's. It appears as the piece's elements packed
// in row-major order, padding included. Offsets and lengths are whole elements and at most a few
// MiB long. Calls come from library threads, several at once, for ranges that do not overlap.
class IndirectMemory {
 public:
  virtual ~IndirectMemory() = default;
  virtual absl::Status Read(int64_t byte_offset, std::span<std::byte> out) = 0;
  virtual absl::Status Write(int64_t byte_offset, std::span<const std::byte> in) = 0;
};

// Where a piece's first element is. It converts from a pointer, which it does not own; loading
// refuses a pointer to const.
struct Memory {
  Memory() = default;
  // NOLINTBEGIN(google-explicit-constructor): callers pass their pointers as they are.
  Memory(void* data) : address(static_cast<std::byte*>(data)), writable(true) {}
  Memory(const void* data) : address(static_cast<std::byte*>(const_cast<void*>(data))) {}
  // NOLINTEND(google-explicit-constructor)
  explicit Memory(std::shared_ptr<IndirectMemory> memory)
      : writable(true), indirect(std::move(memory)) {}

  std::byte* address = nullptr;
  bool writable = false;
  std::shared_ptr<IndirectMemory> indirect;
  // If set, this keeps the memory alive, and the caller leaves the bytes alone until the save has
  // ended. SaveAsync then makes no copy of its own.
  std::shared_ptr<const void> owner;
  // The caller leaves the bytes alone until Checkpointer::WaitCopied has returned. SaveAsync then
  // copies them in the background.
  bool copy_later = false;
};

// The part of a tensor that one stretch of a rank's memory holds. It may be empty.
// Padding is never saved, and is zeroed by a load.
struct Piece {
  Box box;
  Memory memory;
  // In elements: one for each axis, or a single one for a flat range. Empty means packed in
  // row-major order, the only choice for indirect memory and for dtypes below eight bits.
  Shape strides;
  // If set, the memory holds just this range of the box. What runs past the box is padding.
  std::optional<FlatRange> flat;
  // Whether the box may reach past the tensor's shape. What lies there is padding.
  bool padded = false;
};

class Assembly;

// A tensor of global `shape`, and the pieces of it that this rank holds, perhaps none.
struct Tensor {
  // What a save does where ranks hold the same box and their bytes differ. Unless it refuses, the
  // tensor is stored as the lowest rank has it, and each other copy beside it. A load gives a rank
  // its own back if the world size and the box are the same, and otherwise the lowest rank's.
  enum class Drift {
    kRefused,
    // For replicas. It warns, and refuses copies that would more than double a large checkpoint.
    kAllowed,
    // For what differs in normal use, with no warning and no limit.
    kExpected,
  };
  // Where a cast to 16 bits, as by an export, is to give float32 instead.
  enum class NeedsFloat32 { kNo, kInPlaceOfF16, kAlways };

  // All of a tensor, packed.
  static Tensor Whole(DType dtype, const Shape& shape, Memory memory);
  // One box of it, packed.
  static Tensor Shard(DType dtype, const Shape& shape, Box box, Memory memory);
  // One flat range of it.
  static Tensor Flat(DType dtype, const Shape& shape, FlatRange range, Memory memory);

  DType dtype = DType::kF32;
  Shape shape;
  std::vector<Piece> pieces;
  // On save: replicas are not compared, and the lowest rank's copy is kept.
  bool may_differ = false;
  // On save: written under this name too, even where it is an alias in a tie.
  bool store_copy = false;
  // For language bindings: the stored tensors that it is made of, if they are others than itself.
  std::shared_ptr<const Assembly> assembly;
  // On save: it is no parameter, so a NaN in it does not count towards Info::nan. Its drift is at
  // least allowed.
  bool is_buffer = false;
  // On save, in State::tensors: it is an optimizer's, so a NaN in it makes the checkpoint diverged.
  bool is_optimizer_state = false;
  Drift drift = Drift::kRefused;
  // If not 0, the number of ranks that are known to keep it in step. If more ranks give it, they
  // may be holding shards, so no drift is allowed.
  int replica_group = 0;
  NeedsFloat32 needs_float32 = NeedsFloat32::kNo;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_PIECE_H_
