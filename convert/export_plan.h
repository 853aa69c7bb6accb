#ifndef TIEPOINT_CONVERT_EXPORT_PLAN_H_
#define TIEPOINT_CONVERT_EXPORT_PLAN_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "convert/convert.h"
#include "tiepoint/client/checkpoint.h"

namespace tiepoint {

// Every file of an export. It points into the published checkpoint.
struct ExportPlan {
  // `published` is `saved` under the names that it is to be written with.
  static absl::StatusOr<ExportPlan> Of(const Checkpoint& saved, const Checkpoint& published,
                                       const ExportOptions& options);

  // Whether a file that somebody has put into the checkpoint goes along. It remarks on one that
  // could be taken for the exported weights.
  bool TakesAdded(const std::string& path, const ExportOptions& options);

  struct Entry {
    std::string name;
    const TensorInfo* source;
    DType dtype;
  };

  struct TensorFile {
    std::string path;
    std::string header;
    std::vector<Entry> entries;  // back to back after the header
    int64_t data_bytes = 0;
  };

  std::vector<TensorFile> tensor_files;
  // Indexes and changed configs, by path.
  std::map<std::string, std::string> texts;
  // Attached files that are copied as they are.
  std::vector<std::string> copies;
  std::vector<std::string> remarks;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CONVERT_EXPORT_PLAN_H_
