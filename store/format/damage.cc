// The part of StoredCheckpoint that works out what to say when a read has failed.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "shard/describe.h"
#include "shard/geometry/checksum.h"
#include "store/format/manifest.h"
#include "store/format/stored_checkpoint.h"
#include "store/names.h"

namespace tiepoint {
namespace {

bool IsIntact(const TableEntry& entry, const ReadableFile& source) {
  std::vector<std::byte> buffer(std::min<int64_t>(entry.bytes.size(), 4 << 20));
  uint64_t checksum = 0;
  for (int64_t at = entry.bytes.begin; at < entry.bytes.end; at += std::ssize(buffer)) {
    const auto bytes = std::span(buffer).first(std::min(std::ssize(buffer), entry.bytes.end - at));
    if (!source.ReadAt(at, bytes).ok()) return false;
    checksum = Checksum(bytes, checksum);
  }
  return checksum == entry.checksum;
}

}  // namespace

absl::Status StoredCheckpoint::Damaged(std::string_view path, std::string_view fault) const {
  const int file = FindFile(path);
  return UnlessGone(
      absl::DataLossError(absl::StrCat(label_, " is damaged: ", Quote(path), " ", fault,
                                       file < 0 ? "" : AdviceOnChange(manifest_.files(file)))));
}

// Files are opened by path, so those of a successor look like damage to this one's.
absl::Status StoredCheckpoint::UnlessGone(absl::Status status) const {
  if (!absl::IsDataLoss(status) && !absl::IsNotFound(status)) return status;
  const auto file = opener_(kManifestFile, Caching::kCached);
  const absl::StatusOr<v1::Manifest> now = file.ok() ? ReadManifest(**file) : file.status();
  if (now.ok() ? now->id() == manifest_.id() : !absl::IsNotFound(now.status())) return status;
  const bool is_stripped =
      now.ok() && now->has_stripped() && std::ranges::count(now->earlier_ids(), manifest_.id()) > 0;
  return absl::NotFoundError(
      absl::StrCat(label_, " has been ", is_stripped ? "stripped" : "deleted or replaced"));
}

// A block may hold many tensors. With `source`, their own checksums tell which of them are hit.
std::string StoredCheckpoint::NameTensorsIn(int file, ByteRange range,
                                            const ReadableFile* source) const {
  std::vector<std::string> names;
  for (int i = 0; i < std::ssize(table_); ++i) {
    const TableEntry& entry = table_[i];
    const auto is_hit = [&](const RankCopy& copy) {
      return copy.file == file && copy.bytes.begin < range.end && range.begin < copy.bytes.end;
    };
    if (entry.kept == i && entry.rank_copies && std::ranges::any_of(*entry.rank_copies, is_hit))
      names.push_back("some ranks' copies of " + DescribeTensor(entry.part, entry.name));
    const ByteRange common{std::max(entry.bytes.begin, range.begin),
                           std::min(entry.bytes.end, range.end)};
    const TableEntry& kept = table_[entry.kept];
    const bool is_bare_alias =
        entry.kept != i && kept.file == entry.file && kept.bytes == entry.bytes;
    if (entry.file != file || common.empty() || is_bare_alias) continue;
    if (source != nullptr && common != range && IsIntact(entry, *source)) continue;
    names.push_back(DescribeTensor(entry.part, entry.name));
  }
  return names.empty() ? "" : absl::StrCat(", which affects ", FormatList(names));
}

}  // namespace tiepoint
