#ifndef TIEPOINT_SERVER_SAVES_SAVE_POLICY_H_
#define TIEPOINT_SERVER_SAVES_SAVE_POLICY_H_

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "shard/plan/merge_plan.h"
#include "store/catalogue/naming.h"
#include "store/format/contents.h"
#include "store/format/file_plan.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// What a save has written, once all ranks have reported.
struct WrittenSave {
  const MergePlan& merge;
  const FilePlan& files;
  const std::vector<WrittenFile>& written;
  std::vector<std::vector<uint64_t>> digests;  // by rank
  v1::Value values;
  v1::NanReport nans;
  int64_t block_size = 0;
};

// How one save differs from others. The coordinator plans, streams and commits them all alike, and
// asks these in this order.
class SavePolicy {
 public:
  virtual ~SavePolicy() = default;

  virtual absl::StatusOr<FilePlan> PlanFiles(const MergePlan& merge) const = 0;
  // Before any byte is written: whether it may be committed, and as what.
  virtual absl::StatusOr<CommitRequest> Admit() = 0;
  // After the storage has run out of room. False if nothing could be removed.
  virtual bool MakeRoom() const { return false; }
  virtual absl::StatusOr<Contents> ContentsOf(WrittenSave save) const = 0;
  // The last chance to refuse it.
  virtual absl::Status BeforeCommit(std::string_view /*name*/, std::string_view /*attempt*/) {
    return absl::OkStatus();
  }
  virtual void NoteCommitted(const v1::Checkpoint& /*committed*/) const {}
  // On another thread.
  virtual absl::Status Prune(const v1::Checkpoint& committed) const = 0;
};

// What the save itself asks for.
CommitRequest RequestOf(const v1::Save& save);

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_SAVES_SAVE_POLICY_H_
