#include "store/format/stripped_files.h"

#include <algorithm>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/posix.h"
#include "base/status_macros.h"
#include "shard/geometry/checksum.h"
#include "shard/geometry/geometry.h"
#include "store/format/block_checksums.h"
#include "store/format/contents.h"
#include "store/format/manifest.h"
#include "store/format/model_state.h"
#include "store/format/range_reader.h"
#include "store/format/safetensors.h"
#include "store/names.h"

namespace tiepoint {
namespace {

constexpr int64_t kReadSize = 4 << 20;

std::string MovedTensorsFile() { return absl::StrCat(kStrippedPrefix, "safetensors"); }

// The old table stays, because a folder that has lost its manifest is recognised by it.
bool IsRemoved(std::string_view path) {
  return IsStateFile(path) || path == kBlocksFile ||
         path.starts_with(absl::StrCat(kStatePart, "/", kRankCopiesStem));
}

template <typename Field, typename Test>
void EraseIf(Field& field, Test test) {
  field.erase(std::remove_if(field.begin(), field.end(), test), field.end());
}

// Checksums a file as it goes by, whole and by block.
class RunningChecksums {
 public:
  RunningChecksums(int64_t size, int64_t block_size) : size_(size), block_size_(block_size) {}

  void Add(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      const int64_t length = std::min(std::ssize(bytes), block_size_ - (done_ % block_size_));
      block_ = Checksum(bytes.first(length), block_);
      bytes = bytes.subspan(length);
      done_ += length;
      if (done_ % block_size_ != 0 && done_ != size_) continue;
      whole = JoinChecksums(whole, block_, ((done_ - 1) % block_size_) + 1);
      blocks.append(reinterpret_cast<const char*>(&block_), sizeof(block_));
      block_ = 0;
    }
  }

  uint64_t whole = 0;
  std::string blocks;

 private:
  const int64_t size_;
  const int64_t block_size_;
  int64_t done_ = 0;
  uint64_t block_ = 0;
};

class Stripper {
 public:
  Stripper(const StoredCheckpoint& whole, PutFile put, const ProgressFn& progress)
      : whole_(whole), put_(put), progress_(progress), manifest_(whole.manifest()) {}

  absl::StatusOr<v1::Manifest> Run() && {
    TP_RETURN_IF_ERROR(KeepFiles());
    TP_RETURN_IF_ERROR(KeepTensors());
    if (!moved_.empty()) TP_RETURN_IF_ERROR(WriteMovedTensors());
    TP_RETURN_IF_ERROR(WriteValues());
    table_.clear_block_pages();
    for (const uint64_t page : BlockChecksums::PageChecksumsOf(blocks_))
      table_.add_block_pages(page);
    TP_RETURN_IF_ERROR(WriteSideFile(kBlocksFile, blocks_));
    TP_RETURN_IF_ERROR(WriteSideFile(kTableFile, table_.SerializeAsString()));
    return std::move(manifest_);
  }

 private:
  // A tensor of a model that lies in a file which is removed.
  struct Moved {
    v1::StoredTensor* entry;  // in table_
    int file;
    ByteRange bytes;
    SafetensorsEntry header;
  };

  absl::Status KeepFiles() {
    TP_ASSIGN_OR_RETURN(const std::string blocks, whole_.ReadFile(kBlocksFile));
    manifest_.clear_files();
    manifest_.add_required_features(kStrippedFeature);
    const int64_t block_size = manifest_.block_size();
    size_t passed = 0;
    for (const v1::StoredFile& file : whole_.manifest().files()) {
      const size_t count = file.has_blocks() ? (file.size() + block_size - 1) / block_size : 0;
      const size_t begin = std::exchange(passed, passed + (count * sizeof(uint64_t)));
      new_positions_.push_back(IsRemoved(file.path()) ? -1 : manifest_.files_size());
      if (IsRemoved(file.path())) {
        manifest_.mutable_stripped()->add_removed(file.path());
        continue;
      }
      blocks_.append(blocks, begin, passed - begin);
      *manifest_.add_files() = file;
    }
    return absl::OkStatus();
  }

  absl::Status KeepTensors() {
    TP_ASSIGN_OR_RETURN(const std::string bytes, whole_.ReadFile(kTableFile));
    if (!table_.ParseFromString(bytes)) return absl::DataLossError("the table cannot be parsed");
    UntieState();
    const auto is_state = [](const auto& one) { return !BelongsToModel(one.part(), one.name()); };
    EraseIf(*table_.mutable_tensors(), is_state);
    EraseIf(*table_.mutable_assemblies(), is_state);
    EraseIf(*table_.mutable_rank_copies(),
            [&](const v1::RankCopy& copy) { return is_state(copy.stored()); });
    for (v1::StoredTensor& tensor : *table_.mutable_tensors())
      TP_RETURN_IF_ERROR(Relocate(tensor, tensor.name()));
    for (int i = 0; i < table_.rank_copies_size(); ++i) {
      TP_RETURN_IF_ERROR(
          Relocate(*table_.mutable_rank_copies(i)->mutable_stored(), absl::StrCat("copy/", i)));
    }
    return absl::OkStatus();
  }

  // A tie in the state part may be stored under a name that goes, so each name that stays gets an
  // entry of its own.
  void UntieState() {
    std::set<std::string> stored;
    for (const v1::StoredTensor& one : table_.tensors()) {
      if (one.part() == kStatePart) stored.insert(one.name());
    }
    for (const TableEntry& entry : whole_.stored_table()) {
      if (entry.part != kStatePart || stored.contains(entry.name)) continue;
      v1::StoredTensor& alias = *table_.add_tensors();
      alias.set_part(entry.part);
      alias.set_name(entry.name);
      alias.set_dtype(DTypeName(entry.dtype));
      alias.mutable_shape()->Assign(entry.shape.begin(), entry.shape.end());
      alias.set_file(entry.file);
      alias.set_offset(entry.bytes.begin);
      alias.set_checksum(entry.checksum);
    }
    EraseIf(*manifest_.mutable_ties(),
            [](const v1::TieGroup& tie) { return tie.part() == kStatePart; });
  }

  absl::Status Relocate(v1::StoredTensor& entry, const std::string& name_in_header) {
    if (const int position = new_positions_[entry.file()]; position >= 0) {
      entry.set_file(position);
      return absl::OkStatus();
    }
    TP_ASSIGN_OR_RETURN(const DType dtype, ParseDType(entry.dtype()));
    const Shape shape(entry.shape().begin(), entry.shape().end());
    TP_ASSIGN_OR_RETURN(const Grid grid, Grid::Of(dtype, shape));
    moved_.push_back({&entry,
                      entry.file(),
                      {entry.offset(), entry.offset() + grid.bytes},
                      {name_in_header, dtype, shape}});
    return absl::OkStatus();
  }

  // Gives each moved tensor its place, the widest first as in any file. Returns the file's header.
  std::string LayOutMovedTensors() {
    std::ranges::stable_sort(moved_, {},
                             [](const Moved& one) { return -BitWidth(one.header.dtype); });
    std::vector<SafetensorsEntry> entries;
    for (Moved& one : moved_) {
      one.header.bytes = {moved_bytes_, moved_bytes_ + one.bytes.size()};
      moved_bytes_ = one.header.bytes.end;
      entries.push_back(one.header);
    }
    std::string header = EncodeSafetensorsHeader(entries);
    for (const Moved& one : moved_) {
      one.entry->set_file(manifest_.files_size());
      one.entry->set_offset(std::ssize(header) + one.header.bytes.begin);
    }
    return header;
  }

  absl::Status WriteMovedTensors() {
    const std::string header = LayOutMovedTensors();
    const int64_t size = std::ssize(header) + moved_bytes_;
    RangeReader reader(whole_);
    TP_ASSIGN_OR_RETURN(const Mapping buffer, Mapping::Create(reader.BufferSizeFor(kReadSize)));
    RunningChecksums checksums(size, manifest_.block_size());
    std::span<const std::byte> in_hand = std::as_bytes(std::span(header));
    auto next = moved_.begin();
    int64_t done = 0;
    const auto fill = [&](std::span<std::byte> out) -> absl::Status {
      for (std::span<std::byte> rest = out; !rest.empty();) {
        if (in_hand.empty()) {
          TP_RETURN_IF_ERROR(progress_(done, moved_bytes_));
          ByteRange& left = next->bytes;
          const ByteRange step{left.begin, std::min(left.end, left.begin + kReadSize)};
          TP_ASSIGN_OR_RETURN(in_hand, reader.Read(next->file, step, buffer.bytes()));
          done += step.size();
          left.begin = step.end;
          if (left.empty()) ++next;
        }
        const size_t length = std::min(in_hand.size(), rest.size());
        std::ranges::copy(in_hand.first(length), rest.begin());
        in_hand = in_hand.subspan(length);
        rest = rest.subspan(length);
      }
      checksums.Add(out);
      return absl::OkStatus();
    };
    TP_RETURN_IF_ERROR(put_(MovedTensorsFile(), size, fill));
    blocks_ += checksums.blocks;
    ListFile(MovedTensorsFile(), size, checksums.whole, /*has_blocks=*/true, manifest_);
    return absl::OkStatus();
  }

  absl::Status WriteValues() {
    TP_ASSIGN_OR_RETURN(v1::Value values, ModelValuesOf(*whole_.values()));
    if (values.items().empty()) return absl::OkStatus();
    std::vector<v1::Extent*> extents;
    FindExtents(values, extents);
    if (!extents.empty()) {
      TP_ASSIGN_OR_RETURN(const std::string all, whole_.ReadFile(kPerRankFile));
      std::string kept;
      for (v1::Extent* extent : extents) {
        if (extent->offset() < 0 || extent->size() < 0 ||
            extent->offset() > std::ssize(all) - extent->size()) {
          return absl::DataLossError(absl::StrCat("a value points outside ", kPerRankFile));
        }
        kept.append(all, extent->offset(), extent->size());
        extent->set_offset(std::ssize(kept) - extent->size());
      }
      TP_RETURN_IF_ERROR(WriteSideFile(kPerRankFile, kept));
    }
    return WriteSideFile(kValuesFile, values.SerializeAsString());
  }

  static void FindExtents(v1::Value& value, std::vector<v1::Extent*>& found) {
    for (v1::Extent& extent : *value.mutable_extents()) {
      if (extent.size() != 0) found.push_back(&extent);
    }
    for (v1::Value& item : *value.mutable_items()) FindExtents(item, found);
  }

  absl::Status WriteSideFile(std::string_view side_file, std::string_view bytes) {
    const std::string path = SideFileOf(manifest_, side_file);
    ListFile(path, std::ssize(bytes), Checksum(bytes), /*has_blocks=*/false, manifest_);
    return PutBytes(put_, path, bytes);
  }

  const StoredCheckpoint& whole_;
  const PutFile put_;
  const ProgressFn& progress_;
  v1::Manifest manifest_;
  v1::TensorTable table_;
  std::string blocks_;
  // By a file's position in the old manifest. -1 for one that is removed.
  std::vector<int> new_positions_;
  std::vector<Moved> moved_;
  int64_t moved_bytes_ = 0;
};

}  // namespace

absl::Status PutBytes(PutFile put, const std::string& path, std::string_view bytes) {
  return put(path, std::ssize(bytes), [&](std::span<std::byte> out) {
    bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(out.data()), out.size()));
    return absl::OkStatus();
  });
}

absl::StatusOr<v1::Manifest> WriteStrippedFiles(const StoredCheckpoint& whole, PutFile put,
                                                const ProgressFn& progress) {
  return Stripper(whole, put, progress).Run();
}

std::set<std::string> StraysOf(const v1::Manifest& manifest) {
  const auto& removed = manifest.stripped().removed();
  std::set<std::string> strays(removed.begin(), removed.end());
  strays.insert(MovedTensorsFile());
  v1::Manifest stripped;
  stripped.mutable_stripped();
  for (const std::string_view side_file : {kTableFile, kBlocksFile, kValuesFile, kPerRankFile})
    strays.insert(SideFileOf(stripped, side_file));
  for (const v1::StoredFile& file : manifest.files()) strays.erase(file.path());
  return strays;
}

}  // namespace tiepoint
