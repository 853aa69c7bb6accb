// The client's side of the admin and reader services.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "client/connection.h"
#include "client/daemon.h"
#include "client/patience.h"
#include "client/run_backend.h"
#include "rpc/status.h"
#include "shard/status_macros.h"
#include "shard/text.h"
#include "tiepoint/v1/admin.grpc.pb.h"
#include "tiepoint/v1/reader.grpc.pb.h"

namespace tiepoint {
namespace {

using Admin = v1::AdminService::Stub;
using Reader = v1::ReaderService::Stub;

template <typename Stub, typename Request, typename Response>
absl::StatusOr<Response> Ask(const Connection& connection, Stub& stub,
                             grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                          Response*),
                             const Request& request) {
  grpc::ClientContext context;
  connection.Prepare(context);
  Response response;
  TP_RETURN_IF_ERROR(FromGrpc((stub.*method)(&context, request, &response), connection.peer()));
  return response;
}

class RemoteFile : public ReadableFile {
 public:
  RemoteFile(const Connection& connection, v1::ReadFileRequest request)
      : connection_(connection), stub_(connection.channel()), request_(std::move(request)) {}

  absl::Status Open() {
    TP_ASSIGN_OR_RETURN(const auto response, Ask(connection_, stub_, &Reader::ReadFile, request_));
    size_ = response.file_size();
    return absl::OkStatus();
  }

  int64_t size() const override { return size_; }

  absl::Status ReadAt(int64_t offset, std::span<std::byte> out) const override {
    v1::ReadFileRequest request = request_;
    while (!out.empty()) {
      request.set_offset(offset);
      request.set_length(std::min(std::ssize(out), kMaxReadBytes));
      TP_ASSIGN_OR_RETURN(const auto response, Ask(connection_, stub_, &Reader::ReadFile, request));
      if (std::ssize(response.data()) != request.length()) {
        return absl::DataLossError(absl::StrCat(Quote(request.path()), " ends too early"));
      }
      for (const std::string_view chunk : response.data().Chunks()) {
        std::memcpy(out.data(), chunk.data(), chunk.size());
        out = out.subspan(chunk.size());
      }
      offset += request.length();
    }
    return absl::OkStatus();
  }

 private:
  const Connection connection_;
  mutable Reader stub_;
  const v1::ReadFileRequest request_;
  int64_t size_ = 0;
};

class ServerBackend : public RunBackend {
 public:
  ServerBackend(const Connection& connection, std::string run)
      : connection_(connection), admin_(connection.channel()), run_(std::move(run)) {}

  absl::StatusOr<std::vector<v1::Checkpoint>> List() override {
    std::vector<v1::Checkpoint> summaries;
    v1::ListCheckpointsRequest request;
    request.set_run(run_);
    do {
      TP_ASSIGN_OR_RETURN(const auto page,
                          Ask(connection_, admin_, &Admin::ListCheckpoints, request));
      summaries.insert(summaries.end(), page.checkpoints().begin(), page.checkpoints().end());
      request.set_page_token(page.next_page_token());
    } while (!request.page_token().empty());
    return summaries;
  }

  absl::StatusOr<v1::Checkpoint> Get(std::string_view name) override {
    auto request = About<v1::DescribeCheckpointRequest>(name);
    request.set_page_size(-1);
    TP_ASSIGN_OR_RETURN(const auto response,
                        Ask(connection_, admin_, &Admin::DescribeCheckpoint, request));
    return response.checkpoint();
  }

  absl::StatusOr<std::shared_ptr<const CheckpointReader>> Open(
      const v1::Checkpoint& summary) override {
    if (connection_.options().transport == Transport::kAuto) {
      // The id in the manifest tells the server's folder from another at the same path.
      if (auto direct = OpenInFolder(summary); direct.ok()) return direct;
    }
    return CheckpointReader::Open(
        summary,
        [connection = connection_, about = About<v1::ReadFileRequest>(summary.name())](
            std::string_view path, Caching) -> absl::StatusOr<std::unique_ptr<ReadableFile>> {
          v1::ReadFileRequest request = about;
          request.set_path(path);
          auto file = std::make_unique<RemoteFile>(connection, std::move(request));
          TP_RETURN_IF_ERROR(file->Open());
          return file;
        },
        /*nearby=*/false);
  }

  absl::Status Verify(std::string_view name, const WaitOptions& wait,
                      const ProgressFn& progress) override {
    grpc::ClientContext context;
    connection_.Authorize(context);
    absl::Mutex mutex;
    v1::VerifyCheckpointResponse latest;
    grpc::Status outcome;
    absl::Notification ended;
    // On a thread of its own, so that this one can give up.
    std::thread listener([&] {
      const auto stream =
          admin_.VerifyCheckpoint(&context, About<v1::VerifyCheckpointRequest>(name));
      for (v1::VerifyCheckpointResponse response; stream->Read(&response);) {
        const absl::MutexLock lock(mutex);
        latest = response;
      }
      outcome = stream->Finish();
      ended.Notify();
    });
    Patience patience(wait, connection_.options().timeout);
    absl::Status status;
    v1::VerifyCheckpointResponse seen;
    for (bool over = false; !over && status.ok();) {
      over = ended.WaitForNotificationWithTimeout(kPollInterval);
      {
        const absl::MutexLock lock(mutex);
        if (latest.bytes_done() != seen.bytes_done()) patience.NoteProgress();
        seen = latest;
      }
      status = progress(seen.bytes_done(), seen.bytes_total());
      if (!over && patience.Idle() > patience.timeout()) {
        status = absl::DeadlineExceededError(absl::StrCat("no progress from ", connection_.peer()));
      }
    }
    context.TryCancel();
    listener.join();
    return status.ok() ? FromGrpc(outcome, connection_.peer()) : status;
  }

  absl::Status Delete(std::string_view name) override {
    return Ask(connection_, admin_, &Admin::DeleteCheckpoint,
               About<v1::DeleteCheckpointRequest>(name))
        .status();
  }

  absl::Status SetPinned(std::string_view name, bool pinned) override {
    auto request = About<v1::SetPinRequest>(name);
    request.set_pinned(pinned);
    return Ask(connection_, admin_, &Admin::SetPin, request).status();
  }

 private:
  template <typename Request>
  Request About(std::string_view name) const {
    Request request;
    request.set_run(run_);
    request.set_name(name);
    return request;
  }

  const Connection connection_;
  Admin admin_;
  const std::string run_;
};

}  // namespace

std::shared_ptr<RunBackend> MakeServerBackend(const Connection& connection, std::string run) {
  return std::make_shared<ServerBackend>(connection, std::move(run));
}

absl::StatusOr<std::vector<std::string>> ListDaemonRuns(const Address& daemon,
                                                        const ConnectOptions& options) {
  TP_ASSIGN_OR_RETURN(const Connection connection, Connection::To(daemon, kDaemonRole, options));
  Admin admin(connection.channel());
  std::vector<std::string> runs;
  v1::ListRunsRequest request;
  do {
    TP_ASSIGN_OR_RETURN(const auto page, Ask(connection, admin, &Admin::ListRuns, request));
    runs.insert(runs.end(), page.runs().begin(), page.runs().end());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return runs;
}

absl::StatusOr<std::vector<v1::SaveProgress>> ListDaemonSaves(const Address& daemon,
                                                              const ConnectOptions& options) {
  TP_ASSIGN_OR_RETURN(const Connection connection, Connection::To(daemon, kDaemonRole, options));
  Admin admin(connection.channel());
  TP_ASSIGN_OR_RETURN(const auto response,
                      Ask(connection, admin, &Admin::ListSaves, v1::ListSavesRequest()));
  return std::vector(response.saves().begin(), response.saves().end());
}

}  // namespace tiepoint
