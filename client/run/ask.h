#ifndef TIEPOINT_CLIENT_RUN_ASK_H_
#define TIEPOINT_CLIENT_RUN_ASK_H_

#include <memory>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "base/status_macros.h"
#include "client/session/stall_timer.h"
#include "grpcpp/grpcpp.h"
#include "rpc/connection.h"
#include "rpc/status.h"
#include "store/format/verify.h"

namespace tiepoint {

// A server, and how long an answer may take.
struct Line {
  Connection connection;
  absl::Duration timeout;
};

template <typename Stub, typename Request, typename Response>
absl::StatusOr<Response> Ask(const Line& line, Stub& stub,
                             grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                          Response*),
                             const Request& request) {
  const Connection& connection = line.connection;
  grpc::ClientContext context;
  connection.Prepare(context, line.timeout);
  Response response;
  TP_RETURN_IF_ERROR(FromGrpc((stub.*method)(&context, request, &response), connection.peer()));
  return response;
}

// For a call that streams the bytes done and the total. It fails once those have stood still for
// the timeout. Returns the last response.
template <typename Stub, typename Request, typename Response>
absl::StatusOr<Response> AskWithProgress(const Line& line, Stub& stub,
                                         std::unique_ptr<grpc::ClientReader<Response>> (
                                             Stub::*method)(grpc::ClientContext*, const Request&),
                                         const Request& request, const WaitOptions& wait,
                                         const ProgressFn& progress) {
  grpc::ClientContext context;
  line.connection.Authorize(context);
  absl::Mutex mutex;
  Response latest;
  grpc::Status outcome;
  absl::Notification ended;
  // On a thread of its own, so that this one can give up.
  std::thread listener([&] {
    const auto stream = (stub.*method)(&context, request);
    for (Response response; stream->Read(&response);) {
      const absl::MutexLock lock(mutex);
      latest = response;
    }
    outcome = stream->Finish();
    ended.Notify();
  });
  StallTimer timer(wait, line.timeout);
  absl::Status status;
  Response seen;
  for (bool over = false; !over && status.ok();) {
    over = ended.WaitForNotificationWithTimeout(kPollInterval);
    {
      const absl::MutexLock lock(mutex);
      if (latest.bytes_done() != seen.bytes_done()) timer.NoteProgress();
      seen = latest;
    }
    status = progress(seen.bytes_done(), seen.bytes_total());
    if (!over && timer.Idle() > timer.timeout()) {
      status =
          absl::DeadlineExceededError(absl::StrCat("no progress from ", line.connection.peer()));
    }
  }
  context.TryCancel();
  listener.join();
  TP_RETURN_IF_ERROR(status);
  TP_RETURN_IF_ERROR(FromGrpc(outcome, line.connection.peer()));
  return seen;
}

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_RUN_ASK_H_
