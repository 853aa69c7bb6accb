#ifndef TIEPOINT_CLIENT_LOAD_CHECKPOINT_READER_H_
#define TIEPOINT_CLIENT_LOAD_CHECKPOINT_READER_H_

#include <functional>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/posix.h"
#include "base/retry_scope.h"
#include "client/load/match.h"
#include "client/load/open_hold.h"
#include "client/load/tensor_source.h"
#include "client/session/stall_timer.h"
#include "store/format/stored_checkpoint.h"
#include "store/format/verify.h"
#include "tiepoint/client/checkpoint.h"
#include "tiepoint/client/info.h"
#include "tiepoint/client/options.h"
#include "tiepoint/v1/common.pb.h"
#include "tiepoint/v1/reader.pb.h"

namespace tiepoint {

Info ToInfo(const v1::Checkpoint& summary);

// What stands behind a Checkpoint. Threads may share it.
class CheckpointReader : public TensorSource {
 public:
  // What the run that it was opened from gives it.
  struct Setting {
    absl::Duration timeout;
    std::shared_ptr<OpenHold> hold;  // may be null
    // Adds to a report of damage what can be done about it.
    std::function<absl::Status(const absl::Status&)> advise;
    EventSink log;  // may be null
    std::function<absl::StatusOr<v1::ListFilesResponse>()> list_files;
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

  const Info& info() const override { return info_; }
  const std::string& label() const override { return stored_.label(); }
  const NameTable& table() const override { return stored_.table(); }
  const NameTable& stored_table() const override { return stored_.stored_table(); }
  const StoredValues& values() const override { return *stored_.values(); }
  absl::StatusOr<Value> ReadPerRank(const Value::Path& path, const Value::Key& key,
                                    const WaitOptions& wait) const override {
    return Reading(wait, [&] { return stored_.ReadPerRank(path, key); });
  }
  ChunkNeeds NeedsInCommon(const Match& match) const override;
  absl::Status Fill(const Match& match, Company company, const WaitOptions& wait,
                    const ProgressFn& progress) const override {
    return Reading(wait, [&] { return FillFromFiles(match, company, progress); });
  }

  // The files that users have added, and who may read each file.
  absl::StatusOr<v1::ListFilesResponse> ListFiles() const {
    return Reading({}, [&] { return setting_.list_files(); });
  }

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

  const StoredCheckpoint& stored() const { return stored_; }
  const std::vector<FileInfo>& files() const { return files_; }
  // Matches stored().table().
  const std::vector<TensorInfo>& tensors() const { return tensors_; }

 private:
  absl::Status FillFromFiles(const Match& match, Company company, const ProgressFn& progress) const;
  // The wants whose blocks other ranks are likely to read from this host's file system, or the
  // rest.
  std::vector<Want> WantsOf(const Match& match, bool in_common) const;

  Info info_;
  StoredCheckpoint stored_;
  bool nearby_;
  Setting setting_;
  std::vector<FileInfo> files_;
  std::vector<TensorInfo> tensors_;
};

// False for an alias that has no copy in the files.
bool HasOwnBytes(const Checkpoint& checkpoint, const TensorInfo& tensor);

// For the user of a copy or an export.
std::string DescribeLeftOut(const Checkpoint& source, const v1::ListFilesResponse& listed);

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_LOAD_CHECKPOINT_READER_H_
