#ifndef TIEPOINT_SERVER_COORDINATOR_READ_BACK_H_
#define TIEPOINT_SERVER_COORDINATOR_READ_BACK_H_

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "server/coordinator/write_plan.h"
#include "store/format/contents.h"
#include "store/storage.h"

namespace tiepoint {

// Reads a block of each of the shares' samples. kDataLoss if the file system has not kept one.
// `files` and `written` match the plan's files.
absl::Status ReadBackShares(Storage& storage, const WritePlan& write_plan,
                            const std::vector<SharedFile>& files,
                            const std::vector<WrittenFile>& written, int64_t block_size);

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_READ_BACK_H_
