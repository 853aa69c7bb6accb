#ifndef TIEPOINT_CLIENT_SAVE_PREPARED_SAVE_H_
#define TIEPOINT_CLIENT_SAVE_PREPARED_SAVE_H_

#include <string_view>

#include "absl/status/statusor.h"
#include "client/session/session.h"
#include "shard/plan/declaration.h"
#include "tiepoint/client/info.h"
#include "tiepoint/client/options.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {

// A save, checked and ready to be run on any thread.
struct PreparedSave {
  // `of_job` has the fields that are the same for all of the job's saves.
  static absl::StatusOr<PreparedSave> Of(std::string_view name, const State& state,
                                         const SaveOptions& options, v1::Save of_job);

  // It leaves Timings::blocked to the caller.
  absl::StatusOr<Info> Run(Session& session, const WaitOptions& wait) const;

  v1::Save request;
  Declaration declaration;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_SAVE_PREPARED_SAVE_H_
