#include "store/catalogue/own_files.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "shard/geometry/checksum.h"
#include "store/format/manifest.h"
#include "store/format/stripped_files.h"
#include "store/names.h"

namespace tiepoint {
namespace {

using Kind = FileStatus::Kind;

constexpr std::array kSideFiles = {kTableFile, kBlocksFile, kValuesFile, kPerRankFile};
// Reading these costs less than trusting their times would risk.
constexpr int64_t kSmallFile = 1 << 20;

std::string ParentOf(const std::string& path) {
  const size_t slash = path.rfind('/');
  return slash == std::string::npos ? "" : path.substr(0, slash);
}

}  // namespace

absl::StatusOr<uint64_t> ChecksumOfFile(Storage& storage, const std::string& path) {
  const auto file = storage.Open(path, Caching::kCached);
  TP_RETURN_IF_ERROR(file.status());
  const int64_t size = (*file)->size();
  std::vector<std::byte> buffer(std::min<int64_t>(size, 8 << 20));
  uint64_t checksum = 0;
  for (int64_t at = 0; at < size; at += std::ssize(buffer)) {
    const auto bytes = std::span(buffer).first(std::min(std::ssize(buffer), size - at));
    TP_RETURN_IF_ERROR((*file)->ReadAt(at, bytes));
    checksum = Checksum(bytes, checksum);
  }
  return checksum;
}

absl::StatusOr<bool> HasChecksum(Storage& storage, const std::string& path, uint64_t expected) {
  const absl::StatusOr<uint64_t> checksum = ChecksumOfFile(storage, path);
  if (absl::IsPermissionDenied(checksum.status())) return false;
  TP_RETURN_IF_ERROR(checksum.status());
  return *checksum == expected;
}

namespace {

// Nothing for a file that is absent.
absl::StatusOr<std::optional<int64_t>> SizeOf(Storage& storage, const std::string& path) {
  TP_ASSIGN_OR_RETURN(const FileStatus status, storage.Stat(path));
  if (status.kind == Kind::kFile) return status.size;
  const auto file = storage.Open(path, Caching::kCached);
  if (absl::IsNotFound(file.status())) return std::nullopt;
  TP_RETURN_IF_ERROR(file.status());
  return (*file)->size();
}

}  // namespace

OwnPaths::OwnPaths(const v1::Manifest& manifest) : folders{""} {
  for (const v1::StoredFile& file : manifest.files()) files.insert(file.path());
  if (!files.empty()) files.merge(StraysOf(manifest));
  for (const std::string& file : files) {
    for (std::string folder = ParentOf(file); folders.insert(folder).second;)
      folder = ParentOf(folder);
  }
}

absl::StatusOr<OwnFiles> OwnFiles::Find(Storage& storage, const std::string& top,
                                        const v1::Manifest& manifest) {
  TP_ASSIGN_OR_RETURN(const FileStatus last, storage.Stat(JoinPath(top, kManifestFile)));
  // Copying a run gives the manifest a new time, which may be later than an edit's. If the
  // storage's clock is ahead of the coordinator's, that costs only a read.
  const auto& time = manifest.has_copy() ? manifest.copy().time() : manifest.time();
  const absl::Time saved = std::min(
      last.written, absl::FromUnixSeconds(time.seconds()) + absl::Nanoseconds(time.nanos()));
  // Renaming a folder into place leaves the times of its files alone.
  std::set<std::string> touched_folders;
  OwnFiles own;
  const auto is_reached = [&](const std::string& path) {
    return std::ranges::binary_search(own.folders, ParentOf(path));
  };
  for (const std::string& folder : OwnPaths(manifest).folders) {
    if (!folder.empty() && storage.traits().is_file_system) {
      if (!is_reached(folder)) continue;
      TP_ASSIGN_OR_RETURN(const FileStatus status, storage.Stat(JoinPath(top, folder)));
      if (status.kind != Kind::kFolder) continue;
      if (status.changed > saved || touched_folders.contains(ParentOf(folder)))
        touched_folders.insert(folder);
    }
    own.folders.push_back(folder);
  }
  for (const v1::StoredFile& file : manifest.files()) {
    if (!is_reached(file.path())) continue;
    const std::string path = JoinPath(top, file.path());
    TP_ASSIGN_OR_RETURN(const FileStatus status, storage.Stat(path));
    if (status.kind == Kind::kAbsent) continue;
    // A damaged one is of no use to anybody, and alone would pass for a broken checkpoint.
    if (status.kind == Kind::kFile && (std::ranges::count(kSideFiles, file.path()) > 0 ||
                                       file.path().starts_with(kStrippedPrefix))) {
      own.intact.push_back(file.path());
      continue;
    }
    absl::StatusOr<bool> is_intact = status.kind == Kind::kFile && status.size == file.size();
    const bool is_touched =
        status.changed > saved || touched_folders.contains(ParentOf(file.path()));
    if (*is_intact && (status.size <= kSmallFile || is_touched))
      is_intact = HasChecksum(storage, path, ChecksumOf(file));
    // Another process may be removing them too.
    if (absl::IsNotFound(is_intact.status())) continue;
    TP_RETURN_IF_ERROR(is_intact.status());
    (*is_intact ? own.intact : own.changed).push_back(file.path());
  }
  // In a folder, a strip that has left anything has touched state/.
  const bool may_have_strays = !storage.traits().is_file_system || manifest.has_stripped() ||
                               touched_folders.contains(std::string(kStatePart));
  if (!may_have_strays || !is_reached(std::string(kTableFile))) return own;
  const std::set<std::string> strays = StraysOf(manifest);
  TP_ASSIGN_OR_RETURN(const auto names, storage.List(JoinPath(top, kStatePart)));
  for (const std::string& name : names) {
    if (const std::string path = JoinPath(kStatePart, name); strays.contains(path))
      own.intact.push_back(path);
  }
  return own;
}

void WarnOfChangedFiles(const Catalogue& run, const std::string& name, const OwnFiles& own) {
  if (own.changed.empty()) return;
  std::vector<std::string> paths;
  paths.reserve(own.changed.size());
  for (const std::string& path : own.changed) paths.push_back(Quote(path));
  const std::string list = FormatList(paths);
  run.Warn(list,
           absl::StrCat("removed the checkpoint ", Quote(run.storage().Locate(run.Path(name))),
                        " except for ", list, ", which somebody has changed since the save"));
}

absl::Status CheckFileSizes(Storage& storage, const Listed& checkpoint,
                            const std::map<std::string, int64_t>* sizes) {
  for (const v1::StoredFile& file : checkpoint.summary.manifest().files()) {
    std::optional<int64_t> size;
    if (sizes == nullptr) {
      TP_ASSIGN_OR_RETURN(size, SizeOf(storage, JoinPath(checkpoint.folder, file.path())));
    } else if (const auto found = sizes->find(file.path()); found != sizes->end()) {
      size = found->second;
    }
    if (!size)
      return absl::DataLossError(
          absl::StrCat(Quote(file.path()), " is missing", AdviceOnChange(file)));
    if (*size != file.size()) {
      return absl::DataLossError(absl::StrCat(Quote(file.path()), " has ", *size,
                                              " bytes instead of ", file.size(),
                                              AdviceOnChange(file)));
    }
  }
  return absl::OkStatus();
}

}  // namespace tiepoint
