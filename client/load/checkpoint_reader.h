#ifndef TIEPOINT_CLIENT_LOAD_CHECKPOINT_READER_H_
#define TIEPOINT_CLIENT_LOAD_CHECKPOINT_READER_H_

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/retry_scope.h"
#include "tiepoint/client/checkpoint.h"
#include "tiepoint/client/info.h"
#include "client/load/match.h"
#include "client/load/open_hold.h"
#include "tiepoint/client/options.h"
#include "client/session/stall_timer.h"
#include "store/format/stored_checkpoint.h"
#include "store/format/verify.h"
#include "tiepoint/v1/common.pb.h"

namespace tiepoint {

Info ToInfo(const v1::Checkpoint& summary);

// What stands behind a Checkpoint. Threads may share it.
class CheckpointReader {
 public:
  struct Pace {
    Caching caching;
    int workers;
    int64_t read_size;
  };

  // What the run that it was opened from gives it.
  struct Setting {
    absl::Duration timeout;
    std::shared_ptr<OpenHold> hold;  // may be null
    // Adds to a report of damage what can be done about it.
    std::function<absl::Status(const absl::Status&)> advise;
    EventSink log;  // may be null
  };

  // kNotFound if `opener` does not lead to the very checkpoint of `summary`. `nearby` says that
  // it leads to a file system of this host.
  static absl::StatusOr<std::shared_ptr<const CheckpointReader>> Open(const v1::Checkpoint& summary,
                                                                      FileOpener opener,
                                                                      bool nearby, Setting setting);
  CheckpointReader(Info info, StoredCheckpoint stored, bool nearby, Setting setting);

  static const CheckpointReader& Of(const Checkpoint& checkpoint) { return *checkpoint.reader_; }

  // The same checkpoint, offering these in place of the recorded assemblies. With none, it offers
  // the names in the files.
  absl::StatusOr<Checkpoint> WithAssemblies(const v1::TensorTable& assemblies) const;

  // Reads what `match` wants into its memory, and zeroes the padding. `in_company` says that other
  // ranks are loading too, and perhaps the same blocks.
  absl::Status Fill(const Match& match, bool in_company, const ProgressFn& progress) const;

  // Every read of the files goes through this. `read` returns an absl::Status or a StatusOr.
  template <typename Read>
  auto Reading(const WaitOptions& wait, Read read) const -> decltype(read()) {
    if (setting_.hold != nullptr) setting_.hold->Renew();
    const RetryScope retries(RetryLimitOf(wait, setting_.timeout, setting_.log));
    auto result = read();
    if (result.ok()) return result;
    if constexpr (std::is_same_v<decltype(result), absl::Status>) {
      return setting_.advise(result);
    } else {
      return setting_.advise(result.status());
    }
  }

  const Info& info() const { return info_; }
  const StoredCheckpoint& stored() const { return stored_; }
  const std::vector<FileInfo>& files() const { return files_; }
  // Matches stored().table().
  const std::vector<TensorInfo>& tensors() const { return tensors_; }

 private:
  absl::Status Read(std::span<const Want> wants, Pace pace, std::atomic<int64_t>& done,
                    const std::function<absl::Status()>& poll) const;

  Info info_;
  StoredCheckpoint stored_;
  bool nearby_;
  Setting setting_;
  std::vector<FileInfo> files_;
  std::vector<TensorInfo> tensors_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_LOAD_CHECKPOINT_READER_H_
