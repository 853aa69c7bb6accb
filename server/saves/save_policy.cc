#include "server/saves/save_policy.h"

#include "base/posix.h"

namespace tiepoint {

CommitRequest RequestOf(const v1::Save& save) {
  // The owner's bits stay, or the checkpoint could be neither read nor pruned.
  constexpr uint32_t kOthers = 077;
  // This process's own umask is left to the kernel, which lets a default ACL take its place.
  CommitRequest request{.name = save.name(),
                        .overwrite = save.overwrite(),
                        .supersedes = save.supersedes(),
                        .umask = save.umask() & ~Umask() & kOthers};
  if (save.has_replaces())
    request.replaces.emplace(save.replaces().paths().begin(), save.replaces().paths().end());
  for (const auto& [path, bits] : save.withheld()) request.withheld[path] = bits & kOthers;
  return request;
}

}  // namespace tiepoint
