#ifndef TIEPOINT_CONVERT_SAVE_ALONE_H_
#define TIEPOINT_CONVERT_SAVE_ALONE_H_

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/save/prepared_save.h"
#include "tiepoint/client/info.h"
#include "tiepoint/client/options.h"

namespace tiepoint {

// Runs `save`, which writes about `bytes`, as a job of one rank. A failure leaves no new folder
// behind. `poll` is called about every 50 ms, and its failure ends the save.
absl::StatusOr<Info> SaveAlone(const std::string& target, const ConnectOptions& connect,
                               const PreparedSave& save, int64_t bytes,
                               const std::function<absl::Status()>& poll);

}  // namespace tiepoint

#endif  // TIEPOINT_CONVERT_SAVE_ALONE_H_
