#include "store/storage.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace tiepoint {

absl::StatusOr<std::vector<Subfolder>> Storage::Survey(std::string_view directory,
                                                       std::string_view /*file*/) {
  TP_ASSIGN_OR_RETURN(std::vector<std::string> names, List(directory));
  std::vector<Subfolder> subfolders;
  subfolders.reserve(names.size());
  for (std::string& name : names) subfolders.push_back({std::move(name)});
  return subfolders;
}

absl::StatusOr<std::vector<std::string>> Storage::ListFolders(std::string_view directory) {
  TP_ASSIGN_OR_RETURN(std::vector<Subfolder> candidates, Survey(directory, "."));
  std::vector<std::string> names;
  for (Subfolder& one : candidates) {
    TP_ASSIGN_OR_RETURN(const FileStatus status, Stat(JoinPath(directory, one.name)));
    if (status.kind == FileStatus::Kind::kFolder) names.push_back(std::move(one.name));
  }
  std::ranges::sort(names);
  return names;
}

absl::Status WriteFile(Storage& storage, std::string_view path, std::string_view contents,
                       uint32_t withheld) {
  TP_ASSIGN_OR_RETURN(const auto file, storage.Create(path, std::ssize(contents)));
  TP_RETURN_IF_ERROR(storage.Withhold(path, withheld));
  TP_RETURN_IF_ERROR(file->WriteAt(0, std::as_bytes(std::span(contents))));
  return file->Finish();
}

absl::StatusOr<std::string> ReadAll(const ReadableFile& file, int64_t max_size) {
  if (file.size() > max_size) {
    return absl::DataLossError(
        absl::StrCat("it has ", file.size(), " bytes, more than the limit of ", max_size));
  }
  std::string contents(file.size(), '\0');
  TP_RETURN_IF_ERROR(file.ReadAt(0, std::as_writable_bytes(std::span(contents))));
  return contents;
}

std::string JoinPath(std::string_view directory, std::string_view name) {
  const bool needs_slash = !directory.empty() && !name.empty() && !directory.ends_with('/');
  return absl::StrCat(directory, needs_slash ? "/" : "", name);
}

}  // namespace tiepoint
