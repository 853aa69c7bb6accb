#ifndef TIEPOINT_SHARD_PLAN_ASSEMBLY_H_
#define TIEPOINT_SHARD_PLAN_ASSEMBLY_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "shard/geometry/fragment.h"
#include "tiepoint/shard/dtype.h"
#include "tiepoint/shard/piece.h"
#include "tiepoint/v1/assembly.pb.h"

namespace tiepoint {

// How a tensor in memory is made of stored ones, which are its sources. They may be stacked,
// joined, cut, transposed, interleaved, reshaped or only renamed. It is immutable.
class Assembly {
 public:
  struct Axis {
    int64_t length;
    // The tensor's axis that it runs along and its step there, and the same in the source.
    int axis;
    int64_t step;
    int source_axis;
    int64_t source_step;

    bool operator==(const Axis&) const = default;
  };

  struct Block {
    std::string source;
    Shape source_shape;
    Shape offset;
    Shape source_offset;
    std::vector<Axis> axes;
  };

  // A layout error unless the blocks lie within both sides and have as many elements as the tensor.
  static absl::StatusOr<std::shared_ptr<const Assembly>> Of(const v1::Assembly& message);

  v1::Assembly ToProto(std::string_view part, std::string_view name) const;

  const Shape& shape() const { return shape_; }
  const std::vector<Block>& blocks() const { return blocks_; }
  // Of the shape and the blocks.
  uint64_t checksum() const { return checksum_; }

  // Whether the tensor's bytes are those of its whole sources, one after another as in blocks().
  bool IsConcatenation() const { return is_concatenation_; }
  // Whether it is its one source under another name.
  bool IsRenaming() const {
    return is_concatenation_ && blocks_.size() == 1 && blocks_[0].source_shape == shape_;
  }

  // Restates fragments of the tensor as fragments of the sources, listed by block.
  absl::StatusOr<std::vector<std::vector<Fragment>>> Cut(
      DType dtype, const std::vector<Fragment>& fragments) const;

 private:
  Assembly() = default;

  Shape shape_;
  std::vector<Block> blocks_;
  uint64_t checksum_ = 0;
  bool is_concatenation_ = false;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_PLAN_ASSEMBLY_H_
