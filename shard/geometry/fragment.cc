#include "shard/geometry/fragment.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "shard/describe.h"
#include "shard/limits.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

// The longest call that indirect memory gets.
constexpr int64_t kIndirectStep = 4 << 20;

// A transposed tensor is copied an element at a time, where a call to memcpy would dominate.
inline void CopyRun(std::byte* to, const std::byte* from, int64_t length) {
  if (length == 2) {
    std::memcpy(to, from, 2);
  } else if (length == 4) {
    std::memcpy(to, from, 4);
  } else {
    std::memcpy(to, from, length);
  }
}

template <typename Byte, typename Move>
absl::Status MoveIndirect(const Runs& runs, int64_t begin, std::span<Byte> buffer, Move move) {
  absl::Status status;
  runs.ForEach({begin, begin + std::ssize(buffer)}, [&](int64_t address, int64_t length) {
    for (int64_t done = 0; done < length && status.ok(); done += kIndirectStep) {
      status = move(address + done, buffer.subspan(done, std::min(kIndirectStep, length - done)));
    }
    buffer = buffer.subspan(length);
  });
  return status;
}

absl::Status CheckPiece(const Tensor& tensor, const Piece& piece) {
  const Box& box = piece.box;
  const size_t axes = tensor.shape.size();
  if (box.offset.size() != axes || box.size.size() != axes) {
    return LayoutError(
        absl::StrCat("a piece of size ", FormatShape(box.size), " at ", FormatShape(box.offset),
                     " does not have the axes of the shape ", FormatShape(tensor.shape)));
  }
  TP_RETURN_IF_ERROR(CheckSize(box.size));
  const auto in_range = [](int64_t number) { return number >= 0 && number <= kMaxElements; };
  if (!std::ranges::all_of(box.offset, in_range)) {
    return LayoutError(absl::StrCat("a piece has the offset ", FormatShape(box.offset)));
  }
  // Sharders disagree on where an empty piece is, and it makes no difference.
  if (!piece.padded && Volume(box.size) > 0 && !Contains(tensor.shape, box)) {
    return LayoutError(absl::StrCat("the piece ", FormatBox(box), " reaches past the shape ",
                                    FormatShape(tensor.shape), "; mark it as padded if it is"));
  }
  if (piece.flat && !(in_range(piece.flat->begin) && in_range(piece.flat->end) &&
                      piece.flat->begin <= piece.flat->end)) {
    return LayoutError(
        absl::StrCat("a piece has the flat range ", piece.flat->begin, ":", piece.flat->end));
  }
  if (piece.strides.empty()) return absl::OkStatus();
  if (piece.strides.size() != (piece.flat ? 1 : axes)) {
    return LayoutError(absl::StrCat("a piece has ", piece.strides.size(), " strides and needs ",
                                    piece.flat ? 1 : axes));
  }
  if (piece.memory.indirect != nullptr || BitWidth(tensor.dtype) < 8) {
    return LayoutError("indirect memory and dtypes below eight bits must be packed, not strided");
  }
  return absl::OkStatus();
}

// Restates a piece of a dtype below eight bits in bytes of the grid.
absl::StatusOr<Piece> InBytes(const Tensor& tensor, const Grid& grid, Piece piece) {
  const int bits = BitWidth(tensor.dtype);
  const size_t last = grid.shape.size() - 1;
  bool whole = true;
  const auto to_bytes = [&](int64_t& elements) {
    whole = whole && elements * bits % 8 == 0;
    elements = elements * bits / 8;
  };
  Box& box = piece.box;
  for (size_t axis = last + 1; axis < tensor.shape.size() && whole; ++axis) {
    whole = box.offset[axis] == 0 && box.size[axis] == tensor.shape[axis] &&
            box.offset[last] <= kMaxElements / std::max<int64_t>(box.size[axis], 1);
    if (!whole) break;
    box.offset[last] *= box.size[axis];
    box.size[last] *= box.size[axis];
  }
  box.offset.resize(last + 1);
  box.size.resize(last + 1);
  to_bytes(box.offset[last]);
  to_bytes(box.size[last]);
  if (piece.flat) {
    to_bytes(piece.flat->begin);
    to_bytes(piece.flat->end);
  }
  if (!whole) {
    return LayoutError(absl::StrCat("a piece of ", DTypeName(tensor.dtype),
                                    " must begin and end on a whole byte in every row"));
  }
  return piece;
}

// Adds one box of a piece, whose first element is `origin` bytes into the piece's memory.
void AddBox(const Grid& grid, const Memory& memory, Box box, int64_t origin, const Shape& strides,
            Fragments& out) {
  for (size_t axis = 0; axis < box.size.size(); ++axis) {
    const int64_t inside =
        std::clamp<int64_t>(grid.shape[axis] - box.offset[axis], 0, box.size[axis]);
    if (inside == box.size[axis]) continue;
    Shape outside = box.size;
    outside[axis] -= inside;
    out.padding.push_back(
        {memory, Runs(origin + (inside * strides[axis]), outside, strides, grid.unit)});
    if (inside == 0) return;
    box.size[axis] = inside;
  }
  Runs in_tensor = Runs::InTensor(box, grid.shape, grid.unit);
  View view{memory, Runs(origin, box.size, strides, grid.unit)};
  out.held.push_back({std::move(box), std::move(in_tensor), grid.bytes, std::move(view)});
}

void AddFlat(const Grid& grid, const Piece& piece, FlatRange range, Fragments& out) {
  const int64_t step = (piece.strides.empty() ? 1 : piece.strides[0]) * grid.unit;
  const Shape strides = RowMajorStrides(piece.box.size, step);
  const int64_t end = std::min(range.end, Volume(piece.box.size));
  int64_t done = 0;
  for (Box& box : BoxesOfRange(piece.box.size, {range.begin, end})) {
    const int64_t volume = Volume(box.size);
    for (size_t axis = 0; axis < box.size.size(); ++axis) {
      box.offset[axis] += piece.box.offset[axis];
    }
    AddBox(grid, piece.memory, std::move(box), done * step, strides, out);
    done += volume;
  }
  if (const int64_t rest = range.end - range.begin - done; rest > 0) {
    out.padding.push_back({piece.memory, Runs(done * step, Shape{rest}, Shape{step}, grid.unit)});
  }
}

void AddPiece(const Grid& grid, const Piece& piece, Fragments& out) {
  if (piece.flat) {
    AddFlat(grid, piece, *piece.flat, out);
    return;
  }
  Shape strides = piece.strides.empty() ? RowMajorStrides(piece.box.size, 1) : piece.strides;
  for (int64_t& stride : strides) stride *= grid.unit;
  AddBox(grid, piece.memory, piece.box, 0, strides, out);
}

}  // namespace

std::span<std::byte> View::Direct(ByteRange packed) const {
  if (memory.indirect != nullptr || packed.empty() ||
      packed.begin / runs.run_bytes() != (packed.end - 1) / runs.run_bytes()) {
    return {};
  }
  return {memory.address + runs.AddressOf(packed.begin), static_cast<size_t>(packed.size())};
}

absl::Status View::Gather(int64_t begin, std::span<std::byte> buffer) const {
  if (memory.indirect != nullptr) {
    return MoveIndirect(runs, begin, buffer, [&](int64_t offset, std::span<std::byte> out) {
      return memory.indirect->Read(offset, out);
    });
  }
  runs.ForEach({begin, begin + std::ssize(buffer)},
               [to = buffer.data(), from = memory.address](int64_t at, int64_t length) mutable {
                 CopyRun(to, from + at, length);
                 to += length;
               });
  return absl::OkStatus();
}

absl::Status View::Scatter(int64_t begin, std::span<const std::byte> buffer) const {
  if (memory.indirect != nullptr) {
    return MoveIndirect(runs, begin, buffer, [&](int64_t offset, std::span<const std::byte> in) {
      return memory.indirect->Write(offset, in);
    });
  }
  runs.ForEach({begin, begin + std::ssize(buffer)},
               [to = memory.address, from = buffer.data()](int64_t at, int64_t length) mutable {
                 CopyRun(to + at, from, length);
                 from += length;
               });
  return absl::OkStatus();
}

absl::Status View::Zero() const {
  const std::vector<std::byte> zeros(std::min(runs.bytes(), kIndirectStep));
  for (int64_t done = 0; done < runs.bytes(); done += kIndirectStep) {
    TP_RETURN_IF_ERROR(
        Scatter(done, std::span(zeros).first(std::min(runs.bytes() - done, kIndirectStep))));
  }
  return absl::OkStatus();
}

absl::StatusOr<Fragments> Fragments::Of(const Tensor& tensor) {
  TP_ASSIGN_OR_RETURN(const Grid grid, Grid::Of(tensor.dtype, tensor.shape));
  Fragments fragments;
  for (const Piece& piece : tensor.pieces) {
    TP_RETURN_IF_ERROR(CheckPiece(tensor, piece));
    if (piece.flat ? piece.flat->begin == piece.flat->end : Volume(piece.box.size) == 0) continue;
    if (piece.memory.address == nullptr && piece.memory.indirect == nullptr) {
      return LayoutError(absl::StrCat("the piece ", FormatBox(piece.box), " has no memory"));
    }
    if (BitWidth(tensor.dtype) < 8) {
      TP_ASSIGN_OR_RETURN(const Piece bytes, InBytes(tensor, grid, piece));
      AddPiece(grid, bytes, fragments);
    } else {
      AddPiece(grid, piece, fragments);
    }
  }
  return fragments;
}

bool Fragments::SameViewAs(const Fragments& other) const {
  return !held.empty() && std::ranges::equal(held, other.held, [](const auto& a, const auto& b) {
    return a.box == b.box && a.view.runs == b.view.runs &&
           a.view.memory.address == b.view.memory.address &&
           a.view.memory.indirect == b.view.memory.indirect;
  });
}

}  // namespace tiepoint
