#include "snapshot/spared.h"

#include "base/status_macros.h"
#include "client/session/collective_call.h"

namespace tiepoint {

absl::StatusOr<std::optional<uint64_t>> Spared::Agree(uint64_t save, uint64_t heard,
                                                      bool is_pending, const WaitOptions& wait) {
  v1::Contribution own;
  own.set_round(save);
  own.set_value(heard);
  stream_.Contribute(own);
  if (!is_pending) return heard;
  // A rank whose save has failed at once sends nothing, and this rank must go on to hear of that.
  const absl::Status waited = stream_.Await(save, {kGrace, wait.interrupted});
  if (!absl::IsDeadlineExceeded(waited)) TP_RETURN_IF_ERROR(waited);
  const absl::StatusOr<v1::Reduced> all = stream_.ResultOf(save).value_or(waited);
  return all.ok() ? std::optional(all->highest()) : std::nullopt;
}

}  // namespace tiepoint
