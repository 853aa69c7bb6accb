#ifndef TIEPOINT_CONVERT_FOREIGN_FILES_H_
#define TIEPOINT_CONVERT_FOREIGN_FILES_H_

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "store/format/safetensors.h"
#include "store/storage.h"

namespace tiepoint {

// Reads the files that other tools wrote and people downloaded. A failure says what befell one.

// Refuses a link to nowhere and a Git LFS pointer.
absl::StatusOr<std::unique_ptr<ReadableFile>> OpenForeignFile(const std::filesystem::path& path);

struct TensorFile {
  SafetensorsHeader header;
  std::map<std::string, std::string> metadata;
};

absl::StatusOr<TensorFile> ReadTensorFile(const std::filesystem::path& path);

struct ShardIndex {
  // Relative to the index's folder, and inside it.
  std::map<std::string, std::string> file_by_tensor;
  // What PaddleNLP says of an optimizer.
  bool has_master_weights = false;
  bool is_quantized = false;
};

absl::StatusOr<ShardIndex> ReadShardIndex(const std::filesystem::path& path);

}  // namespace tiepoint

#endif  // TIEPOINT_CONVERT_FOREIGN_FILES_H_
