#ifndef TIEPOINT_CLIENT_MEMORY_SNAPSHOT_READER_H_
#define TIEPOINT_CLIENT_MEMORY_SNAPSHOT_READER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "client/load/checkpoint_reader.h"
#include "client/run/run_backend.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// Opens the snapshot that a resolve has been offered, as the checkpoint that it will be. Its bytes
// come from the keepers, and once those have committed it and gone, from that commit in `run`. If
// neither has them, this and any read give kDataLoss.
absl::StatusOr<std::shared_ptr<const CheckpointReader>> OpenOffered(
    const v1::Verdict& resolved, const std::shared_ptr<RunBackend>& run, int rank,
    Transport transport, const WaitOptions& wait);

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_MEMORY_SNAPSHOT_READER_H_
