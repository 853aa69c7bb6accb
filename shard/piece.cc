#include "tiepoint/shard/piece.h"

#include <utility>

namespace tiepoint {

Tensor Tensor::Whole(DType dtype, const Shape& shape, Memory memory) {
  return Shard(dtype, shape, {Shape(shape.size(), 0), shape}, std::move(memory));
}

Tensor Tensor::Shard(DType dtype, const Shape& shape, Box box, Memory memory) {
  return {dtype, shape, {Piece{std::move(box), std::move(memory)}}};
}

Tensor Tensor::Flat(DType dtype, const Shape& shape, FlatRange range, Memory memory) {
  Tensor tensor = Whole(dtype, shape, std::move(memory));
  tensor.pieces.front().flat = range;
  return tensor;
}

}  // namespace tiepoint
