#ifndef TIEPOINT_CONVERT_COPY_H_
#define TIEPOINT_CONVERT_COPY_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tiepoint/client/checkpoint.h"
#include "tiepoint/client/info.h"
#include "tiepoint/client/options.h"
#include "convert/convert.h"
#include "tiepoint/v1/common.pb.h"

namespace tiepoint {

// Copying whole checkpoints between any two stores, and amending one. The memory of a copy does not
// grow with the checkpoint.

// Commits the very files of `source` as `name` in the run `target`, atomically, unless one fails
// its checksum. The copy keeps its source's place in the order of commits, and nothing is pruned.
absl::StatusOr<Info> Copy(const Checkpoint& source, const std::string& target,
                          const std::string& name, const ConnectOptions& connect, bool overwrite,
                          const Progress& progress);

// Copies each commit of one run to another, in order, and applies `retention` to its own copies
// there. A new one goes on where the last has stopped.
class Mirror {
 public:
  static absl::StatusOr<std::unique_ptr<Mirror>> Between(const std::string& source,
                                                         const std::string& target,
                                                         const ConnectOptions& connect,
                                                         const v1::Retention& retention);
  virtual ~Mirror() = default;

  // Waits for the next commit as Follower::Next does, and returns its copy. It warns of one that is
  // damaged or has gone, and takes the one after.
  virtual absl::StatusOr<Info> CopyNext(const WaitOptions& wait, const Progress& progress) = 0;
};

// As Amend in store/catalogue/amend.h, for a run in a folder.
absl::StatusOr<std::vector<std::string>> AmendIn(const std::string& folder, std::string_view name,
                                                 const ConnectOptions& connect);

}  // namespace tiepoint

#endif  // TIEPOINT_CONVERT_COPY_H_
