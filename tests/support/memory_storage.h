#ifndef TIEPOINT_TESTS_SUPPORT_MEMORY_STORAGE_H_
#define TIEPOINT_TESTS_SUPPORT_MEMORY_STORAGE_H_

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "store/folder/folder_commit.h"
#include "store/storage.h"

namespace tiepoint::testing {

// A file system in memory that knows what has been synced, and so what a power cut could leave.
//
// It promises as little as the commit may assume. A file's bytes are lost unless it was finished.
// A change to a directory is atomic, and may be lost unless a directory that it touches was synced;
// changes are kept in order only where they concern the same name.
class MemoryStorage : public Storage {
 public:
  // Is told every call and its path, before it is made and with no other call under way. A failure
  // takes the call's place, except that a write gets half way. kCancelled skips it silently.
  using Hook = std::function<absl::Status(std::string_view call, std::string_view path)>;

  static std::shared_ptr<MemoryStorage> Make();

  const CommitProtocol& commit_protocol() const override { return FolderCommit::Get(); }

  virtual void SetHook(Hook hook) = 0;
  virtual void SyncAll() = 0;

  // What a power cut could leave now: with none of the unsynced changes, with all, with each one
  // alone and with all but each one. Those that look like one returned before are left out, unless
  // `afresh`. A hook may call it.
  virtual std::vector<std::shared_ptr<Storage>> PowerCuts(bool afresh) = 0;
};

}  // namespace tiepoint::testing

#endif  // TIEPOINT_TESTS_SUPPORT_MEMORY_STORAGE_H_
