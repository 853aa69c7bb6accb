#ifndef TIEPOINT_SNAPSHOT_SNAPSHOT_IMAGE_H_
#define TIEPOINT_SNAPSHOT_SNAPSHOT_IMAGE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "base/posix.h"
#include "client/save/prepared_save.h"
#include "tiepoint/v1/keeper.pb.h"

namespace tiepoint {

// A file in memory, which nobody can shrink so as to make another process fault. It is invalid,
// with errno set, after a failure.
Descriptor MakeMemoryFile(const char* name);

// One rank's snapshot, as a keeper sees it: the packed fragments, and the record that follows them.
struct SnapshotImage {
  struct Pages {
    Descriptor fd;
    Mapping mapping;
  };

  // `record` is where the v1::SnapshotRecord lies in `pages`.
  static absl::StatusOr<SnapshotImage> Of(std::shared_ptr<const Pages> pages, ByteRange record);

  // It points into `pages`, and leaves out the fragments that the record has no offset for.
  absl::StatusOr<PreparedSave> ToSave() const;

  std::shared_ptr<const Pages> pages;
  std::span<std::byte> bytes;  // up to the record
  v1::SnapshotRecord record;
};

// A save as a record, whose size does not depend on the offsets.
v1::SnapshotRecord RecordOf(const PreparedSave& save);
// As SnapshotRecord.layout_id. It ignores attached files, whose sizes may change at every step.
uint64_t LayoutIdOf(const PreparedSave& save);

}  // namespace tiepoint

#endif  // TIEPOINT_SNAPSHOT_SNAPSHOT_IMAGE_H_
