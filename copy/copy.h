#ifndef TIEPOINT_COPY_COPY_H_
#define TIEPOINT_COPY_COPY_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "convert/convert.h"
#include "tiepoint/client/checkpoint.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// Copying whole checkpoints between any two stores, and amending one. The memory of a copy does not
// grow with the checkpoint.

// Commits the very files of `source` as `name` in the run `target`, atomically, unless one fails
// its checksum. The files that users have added come along, and nobody may read a file of the copy
// who may not read its source. The copy keeps its source's place in the order of commits, and
// nothing is pruned.
absl::StatusOr<Info> Copy(const Checkpoint& source, const std::string& target,
                          const std::string& name, const ConnectOptions& connect, bool overwrite,
                          const Progress& progress);

// The same in two steps, for a mirror, which adds to the request.
v1::Save CopyRequestFor(const Checkpoint& source, const std::string& name);
// kAborted if an added file has changed meanwhile.
absl::StatusOr<Info> Copy(const Checkpoint& source, const std::string& target, v1::Save request,
                          const ConnectOptions& connect, const Progress& progress);

// What a copy of this checkpoint has. Without an id, a commit of release 1 would pass for one of
// the target's own.
std::string RunIdOfCopy(const v1::Manifest& manifest, const std::string& path);

// As Amend in store/catalogue/amend.h, for a run in a folder.
absl::StatusOr<std::vector<std::string>> AmendIn(const std::string& folder, std::string_view name,
                                                 const ConnectOptions& connect);

}  // namespace tiepoint

#endif  // TIEPOINT_COPY_COPY_H_
