#ifndef TIEPOINT_STORE_FORMAT_FILE_PLAN_H_
#define TIEPOINT_STORE_FORMAT_FILE_PLAN_H_

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shard/plan/merge_plan.h"

namespace tiepoint {

// Where one name of a merged tensor is stored.
struct Placement {
  int tensor = 0;      // in MergePlan::tensors()
  int name = 0;        // in that tensor's names
  int64_t offset = 0;  // in the file
};

// A safetensors file, or an attached file, which is one placement without a header.
struct PlannedFile {
  std::string path;
  std::string header;
  std::vector<Placement> placements;  // in order, tiling all that follows the header
  int64_t size = 0;
};

// The files that the ranks' bytes go into. It follows from the tensors' names, dtypes and shapes
// and the models' metadata, never from how they are sharded.
struct FilePlan {
  // kInvalidArgument for a part, stem or attached file whose name is unfit or shadows another.
  static absl::StatusOr<FilePlan> Of(const MergePlan& plan, int64_t max_file_size);
  // For a copy, whose attached files are all of a checkpoint's.
  static absl::StatusOr<FilePlan> OfCopy(const MergePlan& plan);

  std::vector<PlannedFile> files;
  std::map<std::string, std::string> indexes;  // contents by path
  std::set<std::string> folders;               // within the checkpoint; a parent sorts first
  int64_t bytes = 0;                           // in `files`
};

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FORMAT_FILE_PLAN_H_
