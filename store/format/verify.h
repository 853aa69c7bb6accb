#ifndef TIEPOINT_STORE_FORMAT_VERIFY_H_
#define TIEPOINT_STORE_FORMAT_VERIFY_H_

#include <cstdint>
#include <functional>

#include "absl/status/status.h"
#include "store/format/stored_checkpoint.h"

namespace tiepoint {

// Is told the bytes done and the total, on the calling thread. A failure stops the work.
using ProgressFn = std::function<absl::Status(int64_t done, int64_t total)>;
inline absl::Status IgnoreProgress(int64_t /*done*/, int64_t /*total*/) { return absl::OkStatus(); }

// Reads every byte of every file, past the page cache. It goes on after damage, so that kDataLoss
// names all that is hit, up to ten places.
absl::Status Verify(const StoredCheckpoint& checkpoint, const ProgressFn& progress);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FORMAT_VERIFY_H_
