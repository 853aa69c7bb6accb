#ifndef TIEPOINT_CLIENT_COLLECTIVE_H_
#define TIEPOINT_CLIENT_COLLECTIVE_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/load/checkpoint_reader.h"
#include "client/run/run_backend.h"
#include "client/session/session.h"
#include "tiepoint/client/checkpoint.h"
#include "tiepoint/client/info.h"
#include "tiepoint/client/options.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {

// Each collective operation but a save, as the calls of a session that it consists of. What fails
// on one rank is put to the coordinator, so that all ranks stop at the same call with the same
// verdict.

// `in_memory` is as in v1::Resolve.
absl::StatusOr<std::optional<Info>> FindLatestTogether(Session& session, bool with_state,
                                                       bool in_memory, const WaitOptions& wait);

// Opens the same checkpoint on all ranks. With `in_memory`, which says how to reach keepers, it
// takes the keepers' offer if all ranks can.
absl::StatusOr<std::shared_ptr<const CheckpointReader>> OpenTogether(
    Session& session, RunBackend& run, const CheckpointRef& wanted,
    std::optional<Transport> in_memory, const WaitOptions& wait);

absl::StatusOr<Info> RollBackTogether(Session& session, const CheckpointRef& target,
                                      const WaitOptions& wait);
absl::Status SetTrainingTogether(Session& session, bool trains, const WaitOptions& wait);

// As Checkpointer::Gather.
absl::StatusOr<std::map<int, std::string>> GatherTogether(Session& session, std::string_view topic,
                                                          std::string_view own,
                                                          const WaitOptions& wait);

absl::StatusOr<Loaded> LoadTogether(Session& session, int world_size, const TensorSource& source,
                                    const State& destination, const LoadOptions& options);

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_COLLECTIVE_H_
