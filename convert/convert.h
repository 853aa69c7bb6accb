#ifndef TIEPOINT_CONVERT_CONVERT_H_
#define TIEPOINT_CONVERT_CONVERT_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "convert/cast_rule.h"
#include "convert/model_folder.h"
#include "tiepoint/client/checkpoint.h"
#include "tiepoint/client/info.h"
#include "tiepoint/client/options.h"
#include "tiepoint/shard/dtype.h"

namespace tiepoint {

// Import, export and diff. Their memory does not grow with the tensors.

// Is told the bytes done and the total, on the calling thread. A failure ends the work.
using Progress = std::function<absl::Status(int64_t done, int64_t total)>;
// Tells `wait`, which must outlive the result, and fails once that is interrupted.
inline Progress ProgressOf(const WaitOptions& wait) {
  return [&wait](int64_t done, int64_t total) {
    if (wait.on_progress) wait.on_progress(done, total);
    const bool stops = wait.interrupted && wait.interrupted();
    return stops ? absl::CancelledError("interrupted") : absl::OkStatus();
  };
}

// Saves `source` as the checkpoint `name` of the run `target`. A source without tensors is refused.
absl::StatusOr<Info> Import(const ModelFolder& source, const std::string& target,
                            const std::string& name, const ConnectOptions& connect,
                            const SaveOptions& options, const Progress& progress);

struct ExportOptions {
  FolderFormat format = FolderFormat::kHuggingFace;
  // For the models' tensors, as far as PlanCast allows.
  std::optional<DType> dtype;
  Float32Names float32;
  // Write a tied tensor under each of its names.
  bool copy_aliases = false;
  int64_t max_file_size = SaveOptions().max_file_size;
  // A serialised v1::TensorTable, whose assemblies say how to publish the names in the files.
  std::string assemblies;
  // Leave out the files in which the Trainer and accelerate keep the state of their training.
  bool model_only = false;
};

// Writes the models, under their published names, and the attached files to `folder`, which must be
// absent or empty. After a failure it is as it was. Returns remarks on what was left out.
absl::StatusOr<std::vector<std::string>> Export(const Checkpoint& checkpoint,
                                                const std::string& folder,
                                                const ExportOptions& options,
                                                const Progress& progress);

// A name whose tensor is not the same on both sides.
struct Difference {
  std::optional<TensorInfo> first;
  std::optional<TensorInfo> second;
  // If the shapes are equal: how many elements differ, and how many there are. With one dtype the
  // bits count, and otherwise the values. Elements below eight bits are counted as whole bytes.
  int64_t differing = 0;
  int64_t compared = 0;
  // The largest and the mean absolute difference, where the elements are numbers.
  std::optional<double> largest;
  std::optional<double> mean;
};

// A key of a model's metadata whose value is not the same on both sides.
struct MetadataDifference {
  std::string part;
  std::string key;
  std::optional<std::string> first;
  std::optional<std::string> second;
};

struct Comparison {
  std::vector<Difference> differences;  // by part, then name
  int64_t same = 0;
  std::vector<MetadataDifference> metadata;  // by part, then key
};

using Operand = std::variant<Checkpoint, ModelFolder>;

// Says of a part and a name whether that tensor counts.
using NameFilter = std::function<bool(const std::string&, const std::string&)>;

// Tensors of two checkpoints that have the same checksum are not read. An alias that one side
// leaves out is no difference, nor is the state that a folder has no place for. A checkpoint that
// has both published names and names in memory is compared under those that the other side has.
// Where the ranks' copies differed, the lowest rank's counts.
absl::StatusOr<Comparison> Diff(const Operand& first, const Operand& second,
                                const Progress& progress, const NameFilter& only = nullptr);

}  // namespace tiepoint

#endif  // TIEPOINT_CONVERT_CONVERT_H_
