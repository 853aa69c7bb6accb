#include "store/format/stored_checkpoint.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "shard/describe.h"
#include "shard/geometry/checksum.h"
#include "shard/geometry/geometry.h"
#include "shard/plan/notes.h"
#include "store/format/manifest.h"
#include "store/names.h"

namespace tiepoint {
namespace {

absl::StatusOr<TableEntry> ParseEntry(const v1::StoredTensor& stored,
                                      const v1::Manifest& manifest) {
  TableEntry entry{stored.part(), stored.name()};
  TP_ASSIGN_OR_RETURN(entry.dtype, ParseDType(stored.dtype()));
  entry.shape.assign(stored.shape().begin(), stored.shape().end());
  TP_ASSIGN_OR_RETURN(const Grid grid, Grid::Of(entry.dtype, entry.shape));
  entry.file = stored.file();
  if (entry.file < 0 || entry.file >= manifest.files_size() ||
      !manifest.files(entry.file).has_blocks() || stored.offset() < 0 ||
      stored.offset() % grid.unit != 0 ||
      stored.offset() > manifest.files(entry.file).size() - grid.bytes) {
    return absl::DataLossError("it lies outside the files");
  }
  entry.bytes = {stored.offset(), stored.offset() + grid.bytes};
  entry.checksum = stored.checksum();
  entry.needs_float32 = FromProto(stored.needs_float32());
  return entry;
}

}  // namespace

FileOpener OpenerFor(std::shared_ptr<Storage> storage, std::string folder) {
  return [storage = std::move(storage), folder = std::move(folder)](std::string_view path,
                                                                    Caching caching) {
    return storage->Open(JoinPath(folder, path), caching);
  };
}

absl::StatusOr<StoredCheckpoint> StoredCheckpoint::Open(FileOpener opener, std::string_view label,
                                                        std::string_view id) {
  StoredCheckpoint checkpoint;
  checkpoint.opener_ = std::move(opener);
  checkpoint.label_ = absl::StrCat("checkpoint ", Quote(label));
  const auto file = checkpoint.opener_(kManifestFile, Caching::kCached);
  absl::StatusOr<v1::Manifest> manifest = file.ok() ? ReadManifest(**file) : file.status();
  if (absl::IsNotFound(manifest.status()) ||
      (manifest.ok() && !id.empty() && manifest->id() != id)) {
    return absl::NotFoundError(absl::StrCat(checkpoint.label_, " has been deleted or replaced"));
  }
  if (!manifest.ok()) return InContext(checkpoint.label_, manifest.status());
  checkpoint.manifest_ = *std::move(manifest);
  TP_RETURN_IF_ERROR(checkpoint.ReadTable());
  TP_RETURN_IF_ERROR(checkpoint.ReadValues());
  return checkpoint;
}

absl::Status StoredCheckpoint::ReadTable() {
  TP_ASSIGN_OR_RETURN(const std::string bytes, ReadSideFile(Side(kTableFile)));
  v1::TensorTable stored;
  if (!stored.ParseFromString(bytes)) return Damaged(Side(kTableFile), "cannot be parsed");
  for (const v1::StoredTensor& tensor : stored.tensors()) {
    absl::StatusOr<TableEntry> entry = ParseEntry(tensor, manifest_);
    if (!entry.ok()) {
      return Damaged(Side(kTableFile),
                     absl::StrCat("is wrong for ", DescribeTensor(tensor.part(), tensor.name()),
                                  ": ", entry.status().message()));
    }
    table_.push_back(*std::move(entry));
  }
  SortByName(table_);

  std::vector<TableEntry> aliases;
  for (const v1::TieGroup& tie : manifest_.ties()) {
    const int kept = Find(tie.part(), tie.names(0));
    if (kept < 0) return Damaged(Side(kTableFile), absl::StrCat("lacks ", Quote(tie.names(0))));
    for (const std::string& name : tie.names()) {
      if (Find(tie.part(), name) < 0) aliases.emplace_back(table_[kept]).name = name;
    }
  }
  table_.insert(table_.end(), aliases.begin(), aliases.end());
  SortByName(table_);
  for (int i = 0; i < std::ssize(table_); ++i) table_[i].kept = i;
  for (const v1::TieGroup& tie : manifest_.ties()) {
    const int kept = Find(tie.part(), tie.names(0));
    for (const std::string& name : tie.names()) table_[Find(tie.part(), name)].kept = kept;
  }
  TP_RETURN_IF_ERROR(ReadRankCopies(stored));
  for (const v1::PartNotes& one : stored.notes()) {
    if (notes_.contains(one.part()) || !JoinNotes(one.notes(), notes_[one.part()]).ok())
      return Damaged(Side(kTableFile),
                     absl::StrCat("has wrong notes for the part ", Quote(one.part())));
  }
  if (!stored.assemblies().empty()) {
    absl::StatusOr<NameTable> assembled = Assemble(table_, stored);
    if (!assembled.ok())
      return Damaged(Side(kTableFile), absl::StrCat("is wrong: ", assembled.status().message()));
    assembled_ = *std::move(assembled);
  }
  return OpenBlockChecksums(stored.block_pages());
}

absl::Status StoredCheckpoint::ReadRankCopies(const v1::TensorTable& stored) {
  std::map<int, std::shared_ptr<std::vector<RankCopy>>> by_kept;
  for (const v1::RankCopy& copy : stored.rank_copies()) {
    const absl::StatusOr<TableEntry> entry = ParseEntry(copy.stored(), manifest_);
    const int of = FindName(table_, copy.stored().part(), copy.stored().name());
    if (!entry.ok() || of < 0 || !std::ranges::is_sorted(copy.ranks()) ||
        BitWidth(entry->dtype) != std::max(BitWidth(table_[of].dtype), 8)) {
      return Damaged(Side(kTableFile),
                     absl::StrCat("is wrong for a rank's copy of ",
                                  DescribeTensor(copy.stored().part(), copy.stored().name())));
    }
    auto& copies = by_kept[table_[of].kept];
    if (copies == nullptr) copies = std::make_shared<std::vector<RankCopy>>();
    copies->push_back({{{copy.offset().begin(), copy.offset().end()}, entry->shape},
                       {copy.ranks().begin(), copy.ranks().end()},
                       entry->file,
                       entry->bytes});
  }
  for (TableEntry& entry : table_) {
    if (const auto found = by_kept.find(entry.kept); found != by_kept.end())
      entry.rank_copies = found->second;
  }
  return absl::OkStatus();
}

const ModelNotes& StoredCheckpoint::notes(std::string_view part) const {
  static const absl::NoDestructor<ModelNotes> kNone;
  const auto found = notes_.find(part);
  return found == notes_.end() ? *kNone : found->second;
}

absl::StatusOr<StoredCheckpoint> StoredCheckpoint::WithAssemblies(
    const v1::TensorTable& assemblies) const {
  StoredCheckpoint other = *this;
  if (assemblies.assemblies().empty() && !has_assemblies()) return other;
  TP_ASSIGN_OR_RETURN(other.assembled_, Assemble(table_, assemblies));
  return other;
}

absl::Status StoredCheckpoint::OpenBlockChecksums(std::span<const uint64_t> page_checksums) {
  const int64_t block_size = manifest_.block_size();
  int64_t blocks = 0;
  for (const v1::StoredFile& file : manifest_.files()) {
    first_block_.push_back(blocks);
    if (file.has_blocks()) blocks += (file.size() + block_size - 1) / block_size;
  }
  const int listed = FindFile(Side(kBlocksFile));
  if (listed >= 0 &&
      std::cmp_not_equal(manifest_.files(listed).size(), blocks * sizeof(uint64_t))) {
    return Damaged(Side(kBlocksFile), absl::StrCat("does not hold ", blocks, " checksums"));
  }
  if (listed < 0 || page_checksums.empty()) {
    TP_ASSIGN_OR_RETURN(const std::string contents, ReadSideFile(Side(kBlocksFile)));
    block_checksums_ = std::make_shared<BlockChecksums>(contents);
    return absl::OkStatus();
  }
  block_checksums_ = BlockChecksums::Paged(page_checksums, blocks);
  if (block_checksums_ != nullptr) return absl::OkStatus();
  return Damaged(Side(kTableFile), absl::StrCat("does not fit ", Side(kBlocksFile)));
}

absl::Status StoredCheckpoint::FetchChecksums(
    std::span<const std::pair<int, ByteRange>> ranges) const {
  const int64_t size = manifest_.block_size();
  std::vector<ByteRange> blocks;
  for (const auto& [file, range] : ranges) {
    blocks.push_back({first_block_[file] + (range.begin / size),
                      first_block_[file] + ((range.end + size - 1) / size)});
  }
  const absl::StatusOr<bool> intact = block_checksums_->Fetch(
      blocks, [&] { return OpenFile(FindFile(Side(kBlocksFile)), Caching::kCached); });
  TP_RETURN_IF_ERROR(UnlessGone(intact.status()));
  return *intact ? absl::OkStatus() : Damaged(Side(kBlocksFile), "fails its checksum");
}

absl::Status StoredCheckpoint::ReadValues() {
  std::string bytes;
  if (FindFile(Side(kValuesFile)) >= 0) {
    TP_ASSIGN_OR_RETURN(bytes, ReadSideFile(Side(kValuesFile)));
  }
  auto values = StoredValues::Parse(std::move(bytes));
  if (!values.ok())
    return Damaged(Side(kValuesFile), absl::StrCat("is wrong: ", values.status().message()));
  values_ = *std::move(values);
  return absl::OkStatus();
}

int StoredCheckpoint::FindFile(std::string_view path) const {
  for (int i = 0; i < manifest_.files_size(); ++i) {
    if (manifest_.files(i).path() == path) return i;
  }
  return -1;
}

absl::StatusOr<Value> StoredCheckpoint::ReadPerRank(const Value::Path& path,
                                                    const Value::Key& key) const {
  const auto absent = [&] {
    return absl::NotFoundError(absl::StrCat(label_, " has no per-rank value at ", FormatPath(path),
                                            " with the key ", FormatPath({key})));
  };
  const auto saved = values_->per_rank().find(path);
  if (saved == values_->per_rank().end()) return absent();
  const Value::Entries& keys = saved->second.keys.entries();
  const auto own = std::ranges::find(keys, key, &Value::Entries::value_type::first);
  if (own == keys.end()) return absent();
  const v1::Extent& extent = saved->second.extents[own - keys.begin()];
  if (extent.size() == 0) return Value();

  const int file = FindFile(Side(kPerRankFile));
  if (file < 0 || extent.offset() < 0 || extent.size() < 0 ||
      extent.offset() > manifest_.files(file).size() - extent.size()) {
    return Damaged(Side(kValuesFile), absl::StrCat("points outside ", Side(kPerRankFile)));
  }
  TP_ASSIGN_OR_RETURN(const auto source, OpenFile(file, Caching::kCached));
  std::string bytes(extent.size(), '\0');
  TP_RETURN_IF_ERROR(
      UnlessGone(source->ReadAt(extent.offset(), std::as_writable_bytes(std::span(bytes)))));
  if (Checksum(bytes) != extent.checksum()) {
    return Damaged(Side(kPerRankFile),
                   absl::StrCat("fails its checksum in the value at ", FormatPath(path)));
  }
  TP_ASSIGN_OR_RETURN(const auto value, StoredValues::Parse(std::move(bytes)));
  return value->root();
}

absl::StatusOr<std::string> StoredCheckpoint::ReadSideFile(std::string_view path) const {
  if (FindFile(path) < 0) return Damaged(kManifestFile, absl::StrCat("does not list ", path));
  return ReadFile(path);
}

absl::StatusOr<std::string> StoredCheckpoint::ReadFile(std::string_view path) const {
  const int file = FindFile(path);
  if (file < 0) return absl::NotFoundError(absl::StrCat(label_, " has no file ", Quote(path)));
  TP_ASSIGN_OR_RETURN(const auto source, OpenFile(file, Caching::kCached));
  absl::StatusOr<std::string> bytes = ReadAll(*source, source->size());
  TP_RETURN_IF_ERROR(UnlessGone(bytes.status()));
  if (Checksum(*bytes) != ChecksumOf(manifest_.files(file)))
    return Damaged(path, "fails its checksum");
  return bytes;
}

absl::StatusOr<std::unique_ptr<ReadableFile>> StoredCheckpoint::OpenFile(int file,
                                                                         Caching caching) const {
  const v1::StoredFile& listed = manifest_.files(file);
  absl::StatusOr<std::unique_ptr<ReadableFile>> source = opener_(listed.path(), caching);
  if (absl::IsNotFound(source.status())) {
    return Damaged(listed.path(), "is missing" + NameTensorsIn(file, {0, listed.size()}, nullptr));
  }
  TP_RETURN_IF_ERROR(UnlessGone(source.status()));
  if (const int64_t size = (*source)->size(); size != listed.size()) {
    return Damaged(listed.path(),
                   absl::StrCat("has ", size, " bytes instead of ", listed.size(),
                                NameTensorsIn(file, {size, listed.size()}, nullptr)));
  }
  return source;
}

absl::Status StoredCheckpoint::ReadBlocks(int file, const ReadableFile& source, int64_t offset,
                                          std::span<std::byte> out) const {
  TP_RETURN_IF_ERROR(FetchChecksums({{{file, {offset, offset + std::ssize(out)}}}}));
  TP_RETURN_IF_ERROR(UnlessGone(source.ReadAt(offset, out)));
  const int64_t block_size = manifest_.block_size();
  std::vector<ByteRange> bad;
  for (int64_t at = 0; at < std::ssize(out); at += block_size) {
    const auto block = out.subspan(at, std::min(block_size, std::ssize(out) - at));
    const int64_t number = first_block_[file] + ((offset + at) / block_size);
    if (Checksum(block) != block_checksums_->Of(number))
      bad.push_back({offset + at, offset + at + std::ssize(block)});
  }
  if (bad.empty()) return absl::OkStatus();
  const ByteRange span{bad.front().begin, bad.back().end};
  return Damaged(manifest_.files(file).path(),
                 absl::StrCat("fails its checksum within bytes ", span.begin, " to ", span.end,
                              NameTensorsIn(file, span, &source)));
}

}  // namespace tiepoint
