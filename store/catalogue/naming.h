#ifndef TIEPOINT_STORE_CATALOGUE_NAMING_H_
#define TIEPOINT_STORE_CATALOGUE_NAMING_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/catalogue/catalogue.h"

namespace tiepoint {

// What becomes of a save whose name is taken.
//
// - A diverged or abandoned checkpoint gives its name up, and stays as NAME-commit-N. Where it
//   cannot be renamed, the new one is stored under such a suffix, and the name leads to that.
// - Any other checkpoint is replaced only by a sound save that asks to overwrite. A diverged one is
//   committed beside it, under a suffix.
// - A folder that is no checkpoint gives way if it is empty, if pruning has left it, or if the save
//   asks for that. Its files move into the checkpoint.

// What a save asks of its commit.
struct CommitRequest {
  std::string name;
  bool overwrite = false;
  // As v1::Replaces.
  std::optional<std::vector<std::string>> replaces;
  // The id of the checkpoint that this is a new version of. It replaces that one, pinned or not,
  // and no other.
  std::string supersedes;
  // The permission bits that no file gets, and further ones by path. The top folder is "".
  uint32_t umask = 0;
  std::map<std::string, uint32_t> withheld;

  uint32_t WithheldFrom(const std::string& path) const {
    const auto found = withheld.find(path);
    return umask | (found == withheld.end() ? 0 : found->second);
  }
};

struct Destination {
  std::string stored_name;
  // As in the manifest.
  std::string takes_name;
  // Something lies under the name, and is to be retired.
  bool replaces = false;
  // The checkpoint that lies under the name, and is to be renamed first.
  std::optional<Listed> displaced;
};

// kAlreadyExists, naming the ways out, if the name cannot be had. It changes nothing. `manifest` is
// the new checkpoint's, as far as that is known.
absl::StatusOr<Destination> ChooseDestination(const Catalogue& run, const CommitRequest& request,
                                              const v1::Manifest& manifest = {});
// Where the name is to lead to a checkpoint that is stored under a suffix.
absl::StatusOr<Destination> AliasFor(const Catalogue& run, const std::string& name, int64_t number);
// The first NAME-commit-N that is free, from `number` on, or with 0, from the next commit's.
absl::StatusOr<std::string> FreeNumberedName(const Catalogue& run, std::string_view name,
                                             int64_t number);

// A rescue never overwrites, so this is `name` if that can be had, and else NAME-rescued.
absl::StatusOr<std::string> NameForRescue(const Catalogue& run, const std::string& name);

absl::Status NameTakenError(const Catalogue& run, std::string_view name, std::string_view advice);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_NAMING_H_
