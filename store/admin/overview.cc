#include "store/admin/overview.h"

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/parallel.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "store/admin/run_admin.h"
#include "store/names.h"

namespace tiepoint {
namespace {

struct Folder {
  bool is_run = false;
  std::vector<std::string> to_search;  // paths in the storage
};

absl::StatusOr<Folder> LookInto(Storage& storage, const std::string& path) {
  TP_ASSIGN_OR_RETURN(std::vector<std::string> names, storage.ListFolders(path));
  Folder folder;
  if (std::ranges::binary_search(names, kPrivateFolder)) {
    // A daemon's root has a private folder too, for its probes.
    TP_ASSIGN_OR_RETURN(const auto records, storage.List(JoinPath(path, kPrivateFolder)));
    folder.is_run = std::ranges::any_of(
        records, [](const std::string& name) { return !kProbeFolder.ends_with("/" + name); });
  }
  std::erase_if(names, [](const std::string& name) { return name.starts_with('.'); });
  std::vector<FileStatus> manifests(names.size());
  TP_RETURN_IF_ERROR(
      ParallelFor(names.size(), storage.traits().requests_at_once, [&](size_t i, int) {
        // What cannot be read here is reported when it is searched.
        manifests[i] =
            storage.Stat(JoinPath(JoinPath(path, names[i]), kManifestFile)).value_or(FileStatus());
        return absl::OkStatus();
      }));
  for (size_t i = 0; i < names.size(); ++i) {
    if (manifests[i].kind == FileStatus::Kind::kAbsent) {
      folder.to_search.push_back(JoinPath(path, names[i]));
    } else {
      folder.is_run = true;
    }
  }
  return folder;
}

}  // namespace

absl::StatusOr<std::vector<v1::RunSummary>> SummariseRuns(const std::shared_ptr<Storage>& storage,
                                                          const SearchProgress& progress) {
  std::vector<v1::RunSummary> runs;
  std::vector<std::string> paths = {""};
  for (int64_t looked_at = 0; !paths.empty(); ++looked_at) {
    TP_RETURN_IF_ERROR(progress(looked_at));
    const std::string path = std::move(paths.back());
    paths.pop_back();
    const absl::StatusOr<Folder> folder = LookInto(*storage, path);
    if (folder.ok()) paths.insert(paths.end(), folder->to_search.begin(), folder->to_search.end());
    if (folder.ok() && !folder->is_run) continue;
    absl::StatusOr<v1::RunSummary> summary =
        folder.ok() ? RunAdmin(Catalogue(storage, path)).Summarise() : folder.status();
    // In an object store, a failure says nothing of this one folder.
    if (path.empty() || !storage->traits().is_file_system) TP_RETURN_IF_ERROR(summary.status());
    v1::RunSummary& run = runs.emplace_back(summary.value_or(v1::RunSummary()));
    run.set_name(path.empty() ? kThisRun : path);
    if (!summary.ok()) *run.mutable_failure() = ToProto(summary.status());
  }
  std::ranges::sort(runs, {}, &v1::RunSummary::name);
  return runs;
}

}  // namespace tiepoint
