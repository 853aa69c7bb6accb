#include "tests/support/naive.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "base/status_macros.h"

namespace tiepoint::testing {
namespace {

constexpr char kJunk = '\xa5';

Shape IndexOf(int64_t number, const Shape& size) {
  Shape index(size.size());
  for (size_t axis = size.size(); axis-- > 0; number /= size[axis])
    index[axis] = number % size[axis];
  return index;
}

// The row-major number in the tensor of an element of the piece's box, or -1 for padding.
int64_t ElementOf(const Shape& shape, const Box& box, int64_t number) {
  if (number >= Count(box.size)) return -1;
  const Shape index = IndexOf(number, box.size);
  int64_t element = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (box.offset[axis] + index[axis] >= shape[axis]) return -1;
    element = (element * shape[axis]) + box.offset[axis] + index[axis];
  }
  return element;
}

int64_t PlaceOf(const Piece& piece, int64_t nth) {
  if (piece.strides.empty()) return nth;
  if (piece.flat) return nth * piece.strides[0];
  const Shape index = IndexOf(nth, piece.box.size);
  return std::inner_product(index.begin(), index.end(), piece.strides.begin(), int64_t{0});
}

void CutBox(Random& random, const Shape& shape, const Box& box, int depth,
            std::vector<Piece>& pieces) {
  if (depth > 0 && !shape.empty() && !random.OneIn(4)) {
    const auto axis = random.Between(0, std::ssize(shape) - 1);
    Box first = box;
    Box second = box;
    first.size[axis] = random.Between(0, box.size[axis]);
    second.offset[axis] += first.size[axis];
    second.size[axis] -= first.size[axis];
    CutBox(random, shape, first, depth - 1, pieces);
    CutBox(random, shape, second, depth - 1, pieces);
    return;
  }
  Piece piece{box};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (box.offset[axis] + box.size[axis] < shape[axis] || !random.OneIn(6)) continue;
    piece.padded = true;
    piece.box.size[axis] += random.Between(1, 3);
  }
  if (!random.OneIn(3)) {
    pieces.push_back(piece);
    return;
  }
  const int64_t count = Count(piece.box.size);
  for (int64_t begin = 0; begin < count; begin = piece.flat.value_or(FlatRange{}).end) {
    piece.flat = {begin, begin + random.Between(0, (count / 2) + 2)};
    pieces.push_back(piece);
  }
}

}  // namespace

Whole Whole::Make(Random& random, std::string name, DType dtype, Shape shape) {
  std::string bytes = random.Bytes(Count(shape) * BitWidth(dtype) / 8);
  return {std::move(name), dtype, std::move(shape), std::move(bytes)};
}

int64_t Count(const Shape& size) {
  return std::accumulate(size.begin(), size.end(), int64_t{1}, std::multiplies<>());
}

Box All(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }

Box Rows(const Shape& shape, int64_t begin, int64_t end) {
  Box box = All(shape);
  box.offset[0] = begin;
  box.size[0] = end - begin;
  return box;
}

Box Chunk(const Shape& shape, int axis, int rank, int world_size) {
  const int64_t chunk = (shape[axis] + world_size - 1) / world_size;
  Box box = All(shape);
  box.offset[axis] = std::min(rank * chunk, shape[axis]);
  box.size[axis] = std::min(chunk, shape[axis] - box.offset[axis]);
  return box;
}

absl::Status HookedMemory::Read(int64_t offset, std::span<std::byte> out) {
  TP_RETURN_IF_ERROR(hook_(offset));
  std::memcpy(out.data(), data_ + offset, out.size());
  return absl::OkStatus();
}

absl::Status HookedMemory::Write(int64_t offset, std::span<const std::byte> in) {
  TP_RETURN_IF_ERROR(hook_(offset));
  std::memcpy(data_ + offset, in.data(), in.size());
  return absl::OkStatus();
}

char* Holding::Add(const Whole& whole, Piece piece, StateDict* dict,
                   const HookedMemory::Hook& hook) {
  const int64_t unit = BitWidth(whole.dtype) / 8;
  const FlatRange range = piece.flat.value_or(FlatRange{0, Count(piece.box.size)});
  const int64_t count = range.end - range.begin;
  int64_t lowest = 0;
  int64_t highest = 0;
  for (int64_t nth = 0; nth < count; ++nth) {
    lowest = std::min(lowest, PlaceOf(piece, nth));
    highest = std::max(highest, PlaceOf(piece, nth));
  }
  // With a guard element at each end.
  std::string& buffer = buffers_.emplace_back((highest - lowest + 3) * unit, kJunk);
  std::string& loaded = loaded_.emplace_back(buffer);
  const int64_t first = (1 - lowest) * unit;
  for (int64_t nth = 0; nth < count; ++nth) {
    const int64_t element = ElementOf(whole.shape, piece.box, range.begin + nth);
    const int64_t at = first + (PlaceOf(piece, nth) * unit);
    if (element < 0) {
      std::memset(&loaded[at], 0, unit);
      continue;
    }
    std::memcpy(&loaded[at], &whole.bytes[element * unit], unit);
    if (role_ == kSource) std::memcpy(&buffer[at], &loaded[at], unit);
  }
  piece.memory =
      hook ? Memory(std::make_shared<HookedMemory>(&buffer[first], hook)) : Memory(&buffer[first]);

  auto& tensors = (dict != nullptr ? dict : &state.model)->tensors;
  auto tensor =
      std::ranges::find(tensors, whole.name, [](const auto& entry) { return entry.first; });
  if (tensor == tensors.end())
    tensor = tensors.insert(tensor, {whole.name, {whole.dtype, whole.shape}});
  tensor->second.pieces.push_back(std::move(piece));
  return &buffer[first];
}

bool Holding::IsUntouched() const {
  return std::ranges::all_of(buffers_, [](const std::string& buffer) {
    return buffer.find_first_not_of(kJunk) == std::string::npos;
  });
}

void Holding::Scribble() {
  for (std::string& buffer : buffers_) std::ranges::fill(buffer, kJunk);
}

std::vector<Piece> CutAtRandom(Random& random, const Shape& shape) {
  std::vector<Piece> pieces;
  CutBox(random, shape, All(shape), 3, pieces);
  if (pieces.empty()) pieces.push_back({All(shape)});
  return pieces;
}

std::vector<std::vector<Box>> RuleAtRandom(Random& random, const Shape& shape, int world_size) {
  std::vector<std::vector<Box>> by_rank(world_size, {All(shape)});
  for (int inner = 1; inner < world_size;) {
    int ways = static_cast<int>(random.Between(2, world_size / inner));
    while (world_size / inner % ways != 0) ++ways;
    const bool replicates = shape.empty() || random.OneIn(4);
    const int64_t stage = random.OneIn(6) ? random.Between(0, ways - 1) : -1;
    const int axis = replicates ? 0 : static_cast<int>(random.Between(0, std::ssize(shape) - 1));
    const int stripes = random.OneIn(4) ? 2 : 1;
    for (int rank = 0; rank < world_size; ++rank) {
      const int place = rank / inner % ways;
      if (stage >= 0 && place != stage) by_rank[rank].clear();
      if (stage >= 0 || replicates) continue;
      for (const Box& outer : std::exchange(by_rank[rank], {})) {
        for (int stripe = 0; stripe < stripes; ++stripe) {
          Box& box = by_rank[rank].emplace_back(
              Chunk(outer.size, axis, (stripe * ways) + place, stripes * ways));
          for (size_t i = 0; i < shape.size(); ++i) box.offset[i] += outer.offset[i];
        }
      }
    }
    inner *= ways;
  }
  return by_rank;
}

void StrideAtRandom(Random& random, Piece& piece) {
  const Shape size = piece.flat ? Shape{1} : piece.box.size;
  std::vector<size_t> order(size.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random.engine());
  piece.strides.resize(size.size());
  int64_t stride = random.Between(1, 2);
  for (const size_t axis : order) {
    piece.strides[axis] = random.OneIn(5) ? -stride : stride;
    stride *= std::max<int64_t>(size[axis], 1) + random.Between(0, 1);
  }
}

}  // namespace tiepoint::testing
