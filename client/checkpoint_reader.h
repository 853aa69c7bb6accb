#ifndef TIEPOINT_CLIENT_CHECKPOINT_READER_H_
#define TIEPOINT_CLIENT_CHECKPOINT_READER_H_

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/info.h"
#include "client/match.h"
#include "store/stored_checkpoint.h"
#include "store/verify.h"
#include "tiepoint/v1/common.pb.h"

namespace tiepoint {

Info ToInfo(const v1::Checkpoint& summary);

// What stands behind a Checkpoint. Threads may share it.
class CheckpointReader {
 public:
  // kNotFound if `opener` does not lead to the very checkpoint of `summary`.
  static absl::StatusOr<std::shared_ptr<const CheckpointReader>> Open(const v1::Checkpoint& summary,
                                                                      FileOpener opener);
  CheckpointReader(Info info, StoredCheckpoint stored);

  // Reads what `match` wants into its memory, and zeroes the padding. `in_company` says that other
  // ranks are loading too, and perhaps the same blocks.
  absl::Status Fill(const Match& match, bool in_company, const ProgressFn& progress) const;

  const Info& info() const { return info_; }
  const StoredCheckpoint& stored() const { return stored_; }
  const std::vector<FileInfo>& files() const { return files_; }
  // Matches stored().table().
  const std::vector<TensorInfo>& tensors() const { return tensors_; }

 private:
  Info info_;
  StoredCheckpoint stored_;
  std::vector<FileInfo> files_;
  std::vector<TensorInfo> tensors_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_CHECKPOINT_READER_H_
