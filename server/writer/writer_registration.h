#ifndef TIEPOINT_SERVER_WRITER_WRITER_REGISTRATION_H_
#define TIEPOINT_SERVER_WRITER_WRITER_REGISTRATION_H_

#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "rpc/connection.h"
#include "server/options.h"
#include "server/writer/writer.h"

namespace tiepoint {

// Keeps a writer in the service of a coordinator in another process. Whenever the stream breaks, it
// gives up the writer's shares and registers again. Threads may share it.
class WriterRegistration {
 public:
  // The options and the writer must outlive it.
  WriterRegistration(const ServerOptions& options, Connection coordinator, Writer& writer);
  ~WriterRegistration();

  // OK while it is registered. A lost connection while it is trying; any other failure is final.
  absl::Status state() const;

 private:
  absl::Status Serve();
  absl::Status Prove(const v1::EnlistResponse::Challenge& challenge) const;
  void Become(const absl::Status& state);

  const ServerOptions& options_;
  const Connection coordinator_;
  Writer& writer_;
  absl::Notification stopping_;
  mutable absl::Mutex mutex_;
  absl::Status state_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_WRITER_WRITER_REGISTRATION_H_
