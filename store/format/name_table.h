#ifndef TIEPOINT_STORE_FORMAT_NAME_TABLE_H_
#define TIEPOINT_STORE_FORMAT_NAME_TABLE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "shard/geometry/runs.h"
#include "tiepoint/shard/dtype.h"
#include "tiepoint/shard/piece.h"
#include "tiepoint/v1/manifest.pb.h"

namespace tiepoint {

// What some ranks held in one box of a tensor's grid, where that differed from the lowest rank's.
struct RankCopy {
  Box box;
  std::vector<int> ranks;  // ascending
  int file = 0;
  ByteRange bytes;  // packed
};

// One name in a checkpoint. An alias without a copy of its own points at the kept name's bytes.
struct TableEntry {
  std::string part;
  std::string name;
  DType dtype = DType::kF32;
  Shape shape;
  int file = 0;     // in the manifest
  ByteRange bytes;  // in that file
  uint64_t checksum = 0;
  int kept = 0;  // the entry of its tie's kept name, or its own
  // Set if it is made of other tensors, and is more than renamed. Then `file` is that of its first
  // block, and of `bytes` only the size holds. `checksum` is that of its bytes if it is a
  // concatenation, and otherwise that of its sources' checksums.
  std::shared_ptr<const Assembly> assembly;
  Tensor::NeedsFloat32 needs_float32 = Tensor::NeedsFloat32::kNo;
  // Null if all ranks had the same. With `assembly` it is empty, and the sources have the copies.
  std::shared_ptr<const std::vector<RankCopy>> rank_copies;
};

// Ordered by part, then name.
using NameTable = std::vector<TableEntry>;

void SortByName(NameTable& table);

// The position, or -1.
int FindName(const NameTable& table, std::string_view part, std::string_view name);

// `stored`, with the assemblies of `recorded` in place of their sources, and without what is
// unpublished. A layout error if they do not fit it.
absl::StatusOr<NameTable> Assemble(const NameTable& stored, const v1::TensorTable& recorded);

// The names that loads use, the kept one first.
std::vector<std::string> NamesInMemory(const v1::TieGroup& tie);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FORMAT_NAME_TABLE_H_
