#ifndef TIEPOINT_STORE_FORMAT_SAFETENSORS_H_
#define TIEPOINT_STORE_FORMAT_SAFETENSORS_H_

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shard/geometry/runs.h"
#include "store/storage.h"
#include "tiepoint/shard/dtype.h"
#include "tiepoint/shard/piece.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {

// The library refuses a longer header.
inline constexpr int64_t kMaxSafetensorsHeader = 100'000'000;
// The one key of a header that is not a tensor.
inline constexpr std::string_view kSafetensorsMetadataKey = "__metadata__";

struct SafetensorsEntry {
  std::string name;
  DType dtype = DType::kF32;
  Shape shape;
  ByteRange bytes;  // counted from the start of the data

  friend bool operator==(const SafetensorsEntry&, const SafetensorsEntry&) = default;
};

struct SafetensorsHeader {
  int64_t data_offset = 0;
  std::vector<SafetensorsEntry> entries;  // in the order of their bytes
};

// All that comes before the data: the length, and JSON that is padded with spaces to a multiple of
// 4096 bytes. Its "format" is "pt" unless `metadata` has one. The entries must tile the data, and
// all text must be UTF-8.
std::string EncodeSafetensorsHeader(std::span<const SafetensorsEntry> entries,
                                    Metadata metadata = {});

// Reads and validates the header of any safetensors file. kDataLoss says what is wrong with it.
absl::StatusOr<SafetensorsHeader> ReadSafetensorsHeader(const ReadableFile& file);

// The index by which transformers finds a model's tensors in several files.
std::string EncodeSafetensorsIndex(const std::map<std::string, std::string>& file_by_tensor,
                                   int64_t total_bytes);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FORMAT_SAFETENSORS_H_
