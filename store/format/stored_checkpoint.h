#ifndef TIEPOINT_STORE_FORMAT_STORED_CHECKPOINT_H_
#define TIEPOINT_STORE_FORMAT_STORED_CHECKPOINT_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "shard/geometry/runs.h"
#include "shard/value/stored_values.h"
#include "store/format/block_checksums.h"
#include "store/format/manifest.h"
#include "store/format/name_table.h"
#include "store/storage.h"
#include "tiepoint/shard/dtype.h"
#include "tiepoint/shard/piece.h"
#include "tiepoint/shard/state.h"
#include "tiepoint/shard/value.h"
#include "tiepoint/v1/manifest.pb.h"

namespace tiepoint {

// Opens a file by its path within one checkpoint, in storage or through a daemon.
using FileOpener =
    std::function<absl::StatusOr<std::unique_ptr<ReadableFile>>(std::string_view, Caching)>;

FileOpener OpenerFor(std::shared_ptr<Storage> storage, std::string folder);

// A committed checkpoint, open for reading. Nothing is returned unchecked. Threads may share it.
//
// Damage gives kDataLoss, naming the checkpoint, the file and the tensors. If the checkpoint has
// been deleted or replaced since it was opened, that gives kNotFound instead.
class StoredCheckpoint {
 public:
  // `label` names it in errors. If `id` is given, the manifest must have it.
  static absl::StatusOr<StoredCheckpoint> Open(FileOpener opener, std::string_view label,
                                               std::string_view id = {});

  const v1::Manifest& manifest() const { return manifest_; }
  const std::string& label() const { return label_; }

  // The names that loads offer, which are those that the saved tensors had in memory.
  const NameTable& table() const { return assembled_.empty() ? table_ : assembled_; }
  // The position in table(), or -1.
  int Find(std::string_view part, std::string_view name) const {
    return FindName(table(), part, name);
  }
  // The names in the files.
  const NameTable& stored_table() const { return table_; }
  bool has_assemblies() const { return !assembled_.empty(); }
  // The same checkpoint with these assemblies, or none, in place of the recorded ones.
  absl::StatusOr<StoredCheckpoint> WithAssemblies(const v1::TensorTable& assemblies) const;

  // Empty ones for a part that has none.
  const ModelNotes& notes(std::string_view part) const;

  const std::shared_ptr<const StoredValues>& values() const { return values_; }
  absl::StatusOr<Value> ReadPerRank(const Value::Path& path, const Value::Key& key) const;

  // A whole file. kNotFound if the manifest has none of this path.
  absl::StatusOr<std::string> ReadFile(std::string_view path) const;

  // Opens the manifest's file at this position, and checks its length.
  absl::StatusOr<std::unique_ptr<ReadableFile>> OpenFile(int file, Caching caching) const;
  // Opens a file that somebody has put into the checkpoint. Nothing checks its bytes.
  absl::StatusOr<std::unique_ptr<ReadableFile>> OpenAdded(std::string_view path) const {
    return opener_(path, Caching::kCached);
  }
  // Reads from a file that has blocks. `offset` is on a block's boundary, and `out` ends on one or
  // at the end of the file.
  absl::Status ReadBlocks(int file, const ReadableFile& source, int64_t offset,
                          std::span<std::byte> out) const;
  // Gets at once the checksums that ReadBlocks would get one by one for these ranges of files.
  absl::Status FetchChecksums(std::span<const std::pair<int, ByteRange>> ranges) const;

 private:
  StoredCheckpoint() = default;

  absl::Status ReadTable();
  absl::Status ReadRankCopies(const v1::TensorTable& stored);
  absl::Status OpenBlockChecksums(std::span<const uint64_t> page_checksums);
  absl::Status ReadValues();
  std::string Side(std::string_view side_file) const { return SideFileOf(manifest_, side_file); }
  int FindFile(std::string_view path) const;
  absl::StatusOr<std::string> ReadSideFile(std::string_view path) const;

  // In damage.cc.
  absl::Status Damaged(std::string_view path, std::string_view fault) const;
  absl::Status UnlessGone(absl::Status status) const;
  std::string NameTensorsIn(int file, ByteRange range, const ReadableFile* source) const;

  FileOpener opener_;
  std::string label_;
  v1::Manifest manifest_;
  NameTable table_;
  NameTable assembled_;  // empty without assemblies
  std::map<std::string, ModelNotes, std::less<>> notes_;
  std::shared_ptr<BlockChecksums> block_checksums_;
  std::vector<int64_t> first_block_;  // by file
  std::shared_ptr<const StoredValues> values_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FORMAT_STORED_CHECKPOINT_H_
