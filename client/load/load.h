#ifndef TIEPOINT_CLIENT_LOAD_LOAD_H_
#define TIEPOINT_CLIENT_LOAD_LOAD_H_

#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/load/tensor_source.h"
#include "tiepoint/client/checkpoint.h"
#include "tiepoint/client/options.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {

// The other ranks of a load. This base class is for a process that loads alone.
class LoadPeers {
 public:
  virtual ~LoadPeers() = default;

  virtual int rank() const { return 0; }
  virtual int world_size() const { return 1; }
  // The OR of all ranks' flags once all have come to `step`, or the failure of any.
  virtual absl::StatusOr<std::string> Agree(std::string_view step, const absl::Status& own,
                                            std::string flags);
  // The message of the lowest rank on this host, once all have come to `step`. Empty for a rank
  // that is alone there.
  virtual absl::StatusOr<std::string> HearOnHost(std::string_view /*step*/,
                                                 const std::string& /*message*/) {
    return "";
  }
  virtual bool may_share_memory() const { return false; }
  virtual void NoteProgress() {}
  // Calls `read`, and again where that may help.
  virtual absl::Status Persist(absl::FunctionRef<absl::Status()> read) { return read(); }
};

// Matches the destination against the table, agrees that nothing is refused, and then fills it.
absl::StatusOr<Loaded> LoadWith(LoadPeers& peers, const TensorSource& source,
                                const State& destination, const LoadOptions& options);

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_LOAD_LOAD_H_
