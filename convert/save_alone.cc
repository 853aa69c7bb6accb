#include "convert/save_alone.h"

#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/status_macros.h"
#include "client/embedded/bootstrap.h"
#include "convert/new_folders.h"

namespace tiepoint {

absl::StatusOr<Info> SaveAlone(const std::string& target, const ConnectOptions& connect,
                               const PreparedSave& save, int64_t bytes,
                               const std::function<absl::Status()>& poll) {
  absl::Cleanup clear = [folders = NewFolders::OfRun(target)] { folders.RemoveIfEmpty(); };
  JobOptions job{.connect = connect};
  // For a small checkpoint, making a window for each file would take longer than the save.
  if (bytes < (1 << 20)) job.memory = 16 << 20;
  TP_ASSIGN_OR_RETURN(Bootstrap bootstrap, Bootstrap::Connect(target, job));
  TP_ASSIGN_OR_RETURN(const auto session, bootstrap.Join(job));
  absl::Status stopped;
  const auto interrupted = [&] {
    stopped.Update(poll());
    return !stopped.ok();
  };
  absl::StatusOr<Info> info = save.Run(*session, {.interrupted = interrupted});
  session->Leave();
  if (absl::IsCancelled(info.status())) TP_RETURN_IF_ERROR(stopped);
  if (info.ok()) std::move(clear).Cancel();
  return info;
}

}  // namespace tiepoint
