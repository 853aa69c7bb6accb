#ifndef TIEPOINT_STORE_NAMES_H_
#define TIEPOINT_STORE_NAMES_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace tiepoint {

// The folders of a run, and the names of checkpoints and their files. What lies within a private
// folder is named by the code that owns that folder.

inline constexpr std::string_view kLatest = "latest";

// Within a checkpoint.
inline constexpr std::string_view kManifestFile = "tiepoint.json";
inline constexpr std::string_view kTableFile = "state/table.pb";
inline constexpr std::string_view kBlocksFile = "state/blocks.bin";
inline constexpr std::string_view kValuesFile = "state/values.pb";
// The copies that differ from the lowest rank's are tensor files with this stem, in state/.
inline constexpr std::string_view kRankCopiesStem = "rank_copies";
// So are the model's tensors that are not published.
inline constexpr std::string_view kUnpublishedStem = "unpublished";
inline constexpr std::string_view kPerRankFile = "state/per_rank.bin";
// The files of the state part's tensors begin so.
inline constexpr std::string_view kStateTensorsPrefix = "state/tensors";
// The files that a strip writes begin so.
inline constexpr std::string_view kStrippedPrefix = "state/stripped.";

// Within a run.
inline constexpr std::string_view kPrivateFolder = ".tiepoint";
// By the id of a lease.
inline constexpr std::string_view kLeaseFolder = ".tiepoint/leases";
inline constexpr std::string_view kStagingFolder = ".tiepoint/staging";
inline constexpr std::string_view kOverwriteFolder = ".tiepoint/overwrites";
inline constexpr std::string_view kLeavingFolder = ".tiepoint/leaving";
inline constexpr std::string_view kRetiringFolder = ".tiepoint/retiring";
// By the name of a checkpoint.
inline constexpr std::string_view kCommittedFolder = ".tiepoint/committed";
inline constexpr std::string_view kReplacedFolder = ".tiepoint/replaced";
inline constexpr std::string_view kNameFolder = ".tiepoint/names";
inline constexpr std::string_view kPinFolder = ".tiepoint/pins";
// Pruning has left users' files under this name, and a save may take them in.
inline constexpr std::string_view kLeftoverFolder = ".tiepoint/leftovers";
// A strip of this checkpoint has begun, and may have left files to remove.
inline constexpr std::string_view kStrippingFolder = ".tiepoint/stripping";
// What is saved under this name from now on is stored under a suffix.
inline constexpr std::string_view kAliasFolder = ".tiepoint/aliases";
// Leases of loads, by the fingerprint of a checkpoint and a random id, and those of followers.
inline constexpr std::string_view kReaderFolder = ".tiepoint/readers";
// By the fingerprint of a job.
inline constexpr std::string_view kRescueFolder = ".tiepoint/rescues";
// By sequence number.
inline constexpr std::string_view kClaimFolder = ".tiepoint/claims";
inline constexpr std::string_view kRollbackFolder = ".tiepoint/rollbacks";
// By the term of a trainer.
inline constexpr std::string_view kTrainerFolder = ".tiepoint/trainer";
// By a random id.
inline constexpr std::string_view kRunIdFolder = ".tiepoint/ids";
inline constexpr std::string_view kStatusFolder = ".tiepoint/status";
inline constexpr std::string_view kTrashFolder = ".tiepoint/trash";
inline constexpr std::string_view kProbeFolder = ".tiepoint/probes";  // also in a daemon's root

// Checks the name of a run, checkpoint or part, or a file stem; `what` says which in the error.
// It must be one visible path component of printable UTF-8, and not "latest".
absl::Status CheckName(std::string_view what, std::string_view name);

// Checks the name of a checkpoint that is being looked for.
inline absl::Status CheckNameOrLatest(std::string_view name) {
  return name == kLatest ? absl::OkStatus() : CheckName("checkpoint", name);
}

// Checks a file's path within a checkpoint: such components, joined by '/'.
absl::Status CheckFilePath(std::string_view path);

// File `number`, from 1, of a part's `count`.
std::string TensorFileName(std::string_view stem, int number, int count);
// The stem of such a file, from its path.
std::string StemOfTensorFile(std::string_view path);
std::string IndexFileName(std::string_view stem);
// Whether a loader could take `name` for one of the two above.
bool LooksLikeTensorFile(std::string_view stem, std::string_view name);

// What somebody's file is renamed to when a save has taken its name. `number` counts from 1.
std::string DisplacedName(std::string_view name, int number);

// NAME-commit-NUMBER, for a checkpoint that cannot have the name that it was saved under.
std::string NumberedName(std::string_view name, int64_t number);
// The NUMBER of such a name, or 0.
int64_t NumberIn(std::string_view numbered);
// What a rescue is saved as if its name is taken. `number` counts from 1.
std::string RescuedName(std::string_view name, int number);
// Whether `name` is `prefix` and a number, or what a rescue has made of that.
bool IsPrefixAndNumber(std::string_view prefix, std::string_view name);

// Stands for a manifest's id, which may be any text, in a file's name.
std::string FingerprintOf(std::string_view id);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_NAMES_H_
