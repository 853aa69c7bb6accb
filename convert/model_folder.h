#ifndef TIEPOINT_CONVERT_MODEL_FOLDER_H_
#define TIEPOINT_CONVERT_MODEL_FOLDER_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "convert/other_files.h"
#include "tiepoint/client/info.h"
#include "tiepoint/shard/state.h"
#include "tiepoint/shard/value.h"

namespace tiepoint {

enum class FolderFormat { kHuggingFace, kPaddle };

// What another tool saved, described as a checkpoint is.
struct ModelFolder {
  // `path` is a folder, a safetensors file or an index. A subfolder with weights becomes a part.
  // Without `format`, PaddleNLP's is known by its files. Only headers and indexes are read.
  static absl::StatusOr<ModelFolder> Open(const std::string& path,
                                          std::optional<FolderFormat> format = std::nullopt);

  // All else in a folder whose own model the caller reads, from the files `read`.
  static absl::StatusOr<ModelFolder> OpenBeside(const std::string& folder, const FileNames& read);

  // Reads a stretch of one of `tensors`. Threads may call it at once.
  static absl::Status Read(const TensorInfo& tensor, int64_t offset, std::span<std::byte> out);

  std::string path;
  // Their `file` is a path that can be opened, and they have no checksum.
  std::vector<TensorInfo> tensors;
  // What each model's files are named for, by part.
  std::map<std::string, std::string> stems;
  // From each model's headers, by part. It has no "format" that only says PyTorch or NumPy.
  std::map<std::string, Metadata> metadata;
  // An optimizer's entries, which refer to the tensors of the state part.
  Value values;
  OtherFiles others;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CONVERT_MODEL_FOLDER_H_
