#include "store/catalogue/amend.h"

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "shard/geometry/checksum.h"
#include "store/catalogue/added_files.h"
#include "store/catalogue/commit.h"
#include "store/catalogue/holds.h"
#include "store/catalogue/own_files.h"
#include "store/format/block_checksums.h"
#include "store/format/contents.h"
#include "store/format/manifest.h"
#include "store/format/stored_checkpoint.h"
#include "store/names.h"

namespace tiepoint {
namespace {

// Edited files are held in memory.
constexpr int64_t kMostBytes = 1 << 30;

// The new contents by path, or nothing for a file that has been removed.
using Edits = std::map<std::string, std::optional<std::string>>;

absl::StatusOr<Edits> FindEdits(Storage& storage, const std::string& folder,
                                const StoredCheckpoint& stored) {
  const v1::Manifest& manifest = stored.manifest();
  TP_ASSIGN_OR_RETURN(const OwnFiles own, OwnFiles::Find(storage, folder, manifest));
  const std::set<std::string> intact(own.intact.begin(), own.intact.end());
  std::set<int> with_tensors;
  for (const TableEntry& entry : stored.stored_table()) with_tensors.insert(entry.file);
  Edits edits;
  int64_t room = kMostBytes;
  for (int number = 0; number < manifest.files_size(); ++number) {
    const v1::StoredFile& file = manifest.files(number);
    if (intact.contains(file.path())) continue;
    if (with_tensors.contains(number) || !IsAttached(file)) {
      return absl::FailedPreconditionError(
          absl::StrCat(Quote(file.path()), " of ", stored.label(),
                       " is changed, missing or a link, and is no attached file; tensors and their "
                       "tables cannot be amended"));
    }
    std::optional<std::string>& contents = edits[file.path()];
    const auto source = storage.Open(JoinPath(folder, file.path()), Caching::kCached);
    if (absl::IsNotFound(source.status())) continue;
    TP_RETURN_IF_ERROR(source.status());
    room -= (*source)->size();
    if (room < 0) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the edited files are larger than the limit of ", FormatBytes(kMostBytes)));
    }
    TP_ASSIGN_OR_RETURN(contents, ReadAll(**source, kMostBytes));
  }
  return edits;
}

absl::StatusOr<Contents> WithEdits(const StoredCheckpoint& stored, Edits edits) {
  const v1::Manifest& old = stored.manifest();
  TP_ASSIGN_OR_RETURN(const std::string old_blocks, stored.ReadFile(SideFileOf(old, kBlocksFile)));
  TP_ASSIGN_OR_RETURN(const std::string old_table, stored.ReadFile(SideFileOf(old, kTableFile)));
  Contents contents{.manifest = old};
  contents.manifest.clear_files();
  contents.manifest.add_earlier_ids(old.id());
  std::string& blocks = contents.side_files[SideFileOf(old, kBlocksFile)];
  const size_t block_size = old.block_size();
  std::vector<int> new_numbers;
  size_t passed = 0;
  for (const v1::StoredFile& file : old.files()) {
    new_numbers.push_back(contents.manifest.files_size());
    const size_t count = file.has_blocks() ? (file.size() + block_size - 1) / block_size : 0;
    const size_t begin = std::exchange(passed, passed + (count * sizeof(uint64_t)));
    const auto edit = edits.find(file.path());
    if (edit == edits.end()) {
      blocks.append(old_blocks, begin, passed - begin);
    } else if (std::optional<std::string>& text = edit->second) {
      for (size_t at = 0; at < text->size(); at += block_size) {
        const uint64_t checksum = Checksum(std::string_view(*text).substr(at, block_size));
        blocks.append(reinterpret_cast<const char*>(&checksum), sizeof(checksum));
      }
      contents.side_files[file.path()] = *std::move(text);
    } else {
      continue;
    }
    *contents.manifest.add_files() = file;
  }
  v1::TensorTable table;
  if (!table.ParseFromString(old_table)) return absl::DataLossError("the table cannot be parsed");
  for (v1::StoredTensor& tensor : *table.mutable_tensors())
    tensor.set_file(new_numbers[tensor.file()]);
  for (v1::RankCopy& copy : *table.mutable_rank_copies())
    copy.mutable_stored()->set_file(new_numbers[copy.stored().file()]);
  table.clear_block_pages();
  for (const uint64_t page : BlockChecksums::PageChecksumsOf(blocks)) table.add_block_pages(page);
  contents.side_files[SideFileOf(old, kTableFile)] = table.SerializeAsString();
  for (v1::StoredFile& file : *contents.manifest.mutable_files()) {
    const auto written = contents.side_files.find(file.path());
    if (written == contents.side_files.end()) continue;
    file.set_size(std::ssize(written->second));
    file.set_checksum(FormatChecksum(Checksum(written->second)));
  }
  return contents;
}

// Commits `contents` in place of `old`. Files that the new manifest lists and `contents` lacks are
// taken over from `old`.
absl::Status Supersede(const Catalogue& run, const Listed& old, const Contents& contents) {
  const OwnPaths paths(contents.manifest);
  CommitRequest request{.name = old.summary.name(), .supersedes = old.manifest().id()};
  TP_ASSIGN_OR_RETURN(const v1::ListFilesResponse files, ListFiles(run.storage(), old));
  request.withheld.insert(files.withheld().begin(), files.withheld().end());
  FilePlan plan{.folders = paths.folders};
  plan.folders.erase("");
  TP_ASSIGN_OR_RETURN(const auto attempt, Attempt::Begin(run, std::move(request), plan));
  for (const v1::StoredFile& file : contents.manifest.files()) {
    if (!contents.side_files.contains(file.path()))
      TP_RETURN_IF_ERROR(attempt->TakeOver(old, file.path()));
  }
  return attempt->Commit(contents).status();
}

}  // namespace

absl::StatusOr<std::vector<std::string>> Amend(const Catalogue& run, std::string_view name) {
  // An amendment that was killed may have left it aside.
  TP_RETURN_IF_ERROR(ClearDeadAttempts(run));
  TP_ASSIGN_OR_RETURN(const Listed old, run.GetReadable(ReferenceTo(name)));
  if (old.linked) {
    return absl::FailedPreconditionError(absl::StrCat(
        Quote(old.summary.path()), " is a symbolic link; amend the checkpoint where it lies"));
  }
  const std::string& id = old.summary.manifest().id();
  const auto hold = Hold(run, id);
  TP_ASSIGN_OR_RETURN(
      const StoredCheckpoint stored,
      StoredCheckpoint::Open(OpenerFor(run.shared_storage(), old.folder), old.summary.path(), id));
  TP_ASSIGN_OR_RETURN(Edits edits, FindEdits(run.storage(), old.folder, stored));
  std::vector<std::string> paths;
  for (const auto& [path, contents] : edits) paths.push_back(path);
  if (paths.empty()) return paths;
  TP_ASSIGN_OR_RETURN(const Contents contents, WithEdits(stored, std::move(edits)));
  TP_RETURN_IF_ERROR(Supersede(run, old, contents));
  // The next save tries again, and reports a failure.
  EmptyTrash(run).IgnoreError();
  return paths;
}

}  // namespace tiepoint
