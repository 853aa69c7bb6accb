#ifndef TIEPOINT_STORE_FORMAT_CONTENTS_H_
#define TIEPOINT_STORE_FORMAT_CONTENTS_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shard/plan/merge_plan.h"
#include "store/format/file_plan.h"
#include "tiepoint/v1/manifest.pb.h"
#include "tiepoint/v1/value.pb.h"

namespace tiepoint {

// The checksums of a planned file, as it was written.
struct WrittenFile {
  std::vector<uint64_t> blocks;
  std::vector<uint64_t> placements;
  std::vector<std::string> receipts;  // by window
};

// All of a checkpoint that does not come from the ranks' memory.
struct Contents {
  // `written` matches `files.files`. The caller adds what concerns the save to the manifest, and
  // the commit adds id, sequence and time.
  static absl::StatusOr<Contents> Of(const MergePlan& merge, const FilePlan& files,
                                     const std::vector<WrittenFile>& written, int64_t block_size,
                                     v1::Value values);
  // Of a copy. kDataLoss unless the files of `manifest` are among those that were written.
  static absl::StatusOr<Contents> OfCopy(v1::Manifest manifest, const FilePlan& files,
                                         const std::vector<WrittenFile>& written);

  // Merges a serialised v1::TensorTable into the table.
  void AddToTable(std::string_view more);

  v1::Manifest manifest;
  std::map<std::string, std::string> side_files;   // by path
  std::vector<std::vector<std::string>> receipts;  // by planned file
};

void ListFile(std::string_view path, int64_t size, uint64_t checksum, bool has_blocks,
              v1::Manifest& manifest);

// The checksum of each of merge.tensors(). A mismatch error if one was stored under two names and
// came out differently, which means that a rank changed it during the save.
absl::StatusOr<std::vector<uint64_t>> TensorChecksums(const MergePlan& merge, const FilePlan& files,
                                                      const std::vector<WrittenFile>& written);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FORMAT_CONTENTS_H_
