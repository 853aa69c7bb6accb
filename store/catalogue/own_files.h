#ifndef TIEPOINT_STORE_CATALOGUE_OWN_FILES_H_
#define TIEPOINT_STORE_CATALOGUE_OWN_FILES_H_

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/listed.h"
#include "store/storage.h"
#include "tiepoint/v1/manifest.pb.h"

namespace tiepoint {

// Apart from a delete by name, Tiepoint removes only what it wrote, and never through a symbolic
// link. This tells which files of a checkpoint those are.

// What a manifest accounts for, by path within the checkpoint.
struct OwnPaths {
  explicit OwnPaths(const v1::Manifest& manifest);

  // Without the manifest, and with those that an unfinished strip may have left.
  std::set<std::string> files;
  std::set<std::string> folders;  // with "" for the top
};

struct OwnFiles {
  // Sorts what lies in `top`. A file that was touched after the manifest was written is read whole,
  // as are small ones. An empty manifest stands for one that cannot be read.
  static absl::StatusOr<OwnFiles> Find(Storage& storage, const std::string& top,
                                       const v1::Manifest& manifest);

  // As the save wrote them. Without the manifest.
  std::vector<std::string> intact;
  // Edited, or replaced by somebody's file or link.
  std::vector<std::string> changed;
  // Those that no link leads to, each after its parent.
  std::vector<std::string> folders;
};

// Reads the whole file.
absl::StatusOr<uint64_t> ChecksumOfFile(Storage& storage, const std::string& path);
// Likewise. False too if that is not allowed.
absl::StatusOr<bool> HasChecksum(Storage& storage, const std::string& path, uint64_t expected);

// Says that pruning has left such files where they are.
void WarnOfChangedFiles(const Catalogue& run, const std::string& name, const OwnFiles& own);

// kDataLoss if a file is missing or has the wrong length. With `sizes`, it asks the storage
// nothing.
absl::Status CheckFileSizes(Storage& storage, const Listed& checkpoint,
                            const std::map<std::string, int64_t>* sizes = nullptr);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_OWN_FILES_H_
