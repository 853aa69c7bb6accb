#ifndef TIEPOINT_STORE_SHARED_FILE_PROBE_H_
#define TIEPOINT_STORE_SHARED_FILE_PROBE_H_

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/storage.h"

namespace tiepoint {

// Shows that what two hosts write to different parts of one file both lasts. It does not where each
// mount keeps a copy of an open file and uploads that whole, as gcsfuse and blobfuse2 do.
class SharedFileProbe {
 public:
  // Makes the file, writes the first half and keeps it open. The storage must outlive the probe.
  static absl::StatusOr<std::unique_ptr<SharedFileProbe>> Begin(Storage& storage);
  // What the other host does next.
  static absl::Status WriteSecondHalf(Storage& storage, const std::string& path);

  SharedFileProbe(const SharedFileProbe&) = delete;
  SharedFileProbe& operator=(const SharedFileProbe&) = delete;
  ~SharedFileProbe();

  const std::string& path() const { return path_; }
  // Closes the file and reads it. kFailedPrecondition unless both halves are there.
  absl::Status Finish();

 private:
  explicit SharedFileProbe(Storage& storage);

  Storage& storage_;
  const std::string path_;
  std::unique_ptr<WritableFile> file_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_SHARED_FILE_PROBE_H_
