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
#include "absl/time/clock.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/run/daemon.h"
#include "client/run/run_backend.h"
#include "client/session/stall_timer.h"
#include "rpc/client_stream.h"
#include "rpc/connection.h"
#include "rpc/status.h"
#include "tiepoint/shard/errors.h"
#include "store/open_storage.h"
#include "tiepoint/v1/admin.grpc.pb.h"
#include "tiepoint/v1/reader.grpc.pb.h"

namespace tiepoint {
namespace {

using Admin = v1::AdminService::Stub;
using Reader = v1::ReaderService::Stub;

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

class RemoteFile : public ReadableFile {
 public:
  RemoteFile(const Line& line, v1::ReadFileRequest request)
      : line_(line), stub_(line.connection.channel()), request_(std::move(request)) {}

  absl::Status Open() {
    TP_ASSIGN_OR_RETURN(const auto response, Ask(line_, stub_, &Reader::ReadFile, request_));
    size_ = response.file_size();
    return absl::OkStatus();
  }

  int64_t size() const override { return size_; }

  absl::Status ReadAt(int64_t offset, std::span<std::byte> out) const override {
    v1::ReadFileRequest request = request_;
    while (!out.empty()) {
      request.set_offset(offset);
      request.set_length(std::min(std::ssize(out), kMaxReadBytes));
      TP_ASSIGN_OR_RETURN(const auto response, Ask(line_, stub_, &Reader::ReadFile, request));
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
  const Line line_;
  mutable Reader stub_;
  const v1::ReadFileRequest request_;
  int64_t size_ = 0;
};

class RemoteHold : public Lease {
 public:
  RemoteHold(const Line& line, v1::HoldRequest request)
      : stream_(line.connection.peer(), wake_, [&](grpc::ClientContext* context, auto* reactor) {
          line.connection.Authorize(*context);
          Reader(line.connection.channel()).async()->Hold(context, reactor);
        }) {
    Exchange(std::move(request), std::min(line.timeout, absl::Seconds(10)));
  }

  // Waits, so that a save which follows can prune.
  ~RemoteHold() override { Exchange({}, absl::Seconds(1)); }

  bool lost() const override { return stream_.End().has_value(); }
  bool unprotected() const { return unprotected_; }
  absl::Status refusal() const { return stream_.End().value_or(absl::OkStatus()); }

 private:
  void Exchange(v1::HoldRequest request, absl::Duration limit) {
    stream_.Send(std::move(request));
    const WaitOptions wait;
    for (StallTimer timer(wait, limit); !stream_.End() && timer.Idle() < limit;) {
      if (const std::optional<v1::HoldResponse> response = stream_.Receive()) {
        unprotected_ = response->unprotected();
        return;
      }
      wake_.Wait(kPollInterval);
    }
  }

  bool unprotected_ = false;
  WakeSignal wake_;
  ClientStream<v1::HoldRequest, v1::HoldResponse> stream_;
};

class ServerBackend : public RunBackend {
 public:
  ServerBackend(const Connection& connection, const ConnectOptions& options, std::string target,
                std::string run)
      : RunBackend(std::move(target), options),
        line_{connection, options.timeout},
        transport_(options.transport),
        admin_(connection.channel()),
        run_(std::move(run)) {}

  absl::StatusOr<std::vector<v1::Checkpoint>> List() override {
    std::vector<v1::Checkpoint> summaries;
    v1::ListCheckpointsRequest request;
    request.set_run(run_);
    do {
      TP_ASSIGN_OR_RETURN(const auto page, Ask(line_, admin_, &Admin::ListCheckpoints, request));
      summaries.insert(summaries.end(), page.checkpoints().begin(), page.checkpoints().end());
      request.set_page_token(page.next_page_token());
    } while (!request.page_token().empty());
    return summaries;
  }

  absl::StatusOr<v1::Checkpoint> Get(std::string_view name) override {
    auto request = About<v1::DescribeCheckpointRequest>(name);
    request.set_page_size(-1);
    TP_ASSIGN_OR_RETURN(const auto response,
                        Ask(line_, admin_, &Admin::DescribeCheckpoint, request));
    for (const std::string& warning : response.warnings()) warn()(warning, warning);
    return response.checkpoint();
  }

  absl::StatusOr<std::shared_ptr<const CheckpointReader>> OpenFiles(
      const v1::Checkpoint& summary, const CheckpointReader::Setting& setting) override {
    const auto storage =
        transport_ == Transport::kAuto ? OpenStorage(summary.path()).value_or(nullptr) : nullptr;
    if (storage != nullptr) {
      // The id in the manifest tells the server's folder from another at the same path.
      const absl::Time start = absl::Now();
      auto direct = CheckpointReader::Open(summary, OpenerFor(storage, ""),
                                           /*nearby=*/storage->traits().is_file_system, setting);
      if (direct.ok() || absl::Now() - start >= RetryScope::Current().timeout * 0.9) return direct;
    }
    return CheckpointReader::Open(
        summary,
        [line = line_, about = About<v1::ReadFileRequest>(summary.name())](
            std::string_view path, Caching) -> absl::StatusOr<std::unique_ptr<ReadableFile>> {
          v1::ReadFileRequest request = about;
          request.set_path(path);
          auto file = std::make_unique<RemoteFile>(line, std::move(request));
          TP_RETURN_IF_ERROR(file->Open());
          return file;
        },
        /*nearby=*/false, setting);
  }

  std::unique_ptr<Lease> Hold(const std::string& id, const std::string& name) override {
    v1::HoldRequest request;
    request.set_run(run_);
    request.set_id(id);
    request.set_name(name);
    auto hold = std::make_unique<RemoteHold>(line_, std::move(request));
    if (const absl::Status refusal = hold->refusal(); !refusal.ok() && !IsConnectionLost(refusal)) {
      warn()("hold", absl::StrCat("checkpoint ", Quote(name),
                                  " may be pruned while it is open: ", refusal.message()));
    }
    if (hold->unprotected()) return nullptr;
    return hold;
  }

  absl::Status Verify(std::string_view name, const WaitOptions& wait,
                      const ProgressFn& progress) override {
    grpc::ClientContext context;
    line_.connection.Authorize(context);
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
    StallTimer timer(wait, line_.timeout);
    absl::Status status;
    v1::VerifyCheckpointResponse seen;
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
            absl::DeadlineExceededError(absl::StrCat("no progress from ", line_.connection.peer()));
      }
    }
    context.TryCancel();
    listener.join();
    return status.ok() ? FromGrpc(outcome, line_.connection.peer()) : status;
  }

  absl::Status Delete(std::string_view name) override {
    return Ask(line_, admin_, &Admin::DeleteCheckpoint, About<v1::DeleteCheckpointRequest>(name))
        .status();
  }

  absl::Status SetPinned(std::string_view name, bool pinned) override {
    auto request = About<v1::SetPinRequest>(name);
    request.set_pinned(pinned);
    return Ask(line_, admin_, &Admin::SetPin, request).status();
  }

  absl::Status Prune(std::string_view name) override {
    const auto response =
        Ask(line_, admin_, &Admin::PruneCheckpoint, About<v1::PruneCheckpointRequest>(name));
    if (absl::IsUnimplemented(response.status()) && KindOf(response.status()) == ErrorKind::kNone) {
      return absl::UnimplementedError(
          absl::StrCat(line_.connection.peer(),
                       " lacks the call PruneCheckpoint; upgrade it, or give it a "
                       "rule such as keep_last"));
    }
    TP_RETURN_IF_ERROR(response.status());
    for (const std::string& warning : response->warnings()) warn()(warning, warning);
    for (const std::string& event : response->events()) log()(event);
    return absl::OkStatus();
  }

 private:
  template <typename Request>
  Request About(std::string_view name) const {
    Request request;
    request.set_run(run_);
    request.set_name(name);
    return request;
  }

  const Line line_;
  const Transport transport_;
  Admin admin_;
  const std::string run_;
};

}  // namespace

std::shared_ptr<RunBackend> MakeServerBackend(const Connection& connection,
                                              const ConnectOptions& options, std::string target,
                                              std::string run) {
  return std::make_shared<ServerBackend>(connection, options, std::move(target), std::move(run));
}

absl::StatusOr<std::vector<std::string>> ListDaemonRuns(const Address& daemon,
                                                        const ConnectOptions& options) {
  TP_ASSIGN_OR_RETURN(const Connection connection,
                      Connection::To(daemon, kDaemonRole, options.token));
  Admin admin(connection.channel());
  std::vector<std::string> runs;
  v1::ListRunsRequest request;
  do {
    TP_ASSIGN_OR_RETURN(const auto page,
                        Ask({connection, options.timeout}, admin, &Admin::ListRuns, request));
    runs.insert(runs.end(), page.runs().begin(), page.runs().end());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return runs;
}

absl::StatusOr<std::vector<v1::SaveProgress>> ListDaemonSaves(const Address& daemon,
                                                              const ConnectOptions& options) {
  TP_ASSIGN_OR_RETURN(const Connection connection,
                      Connection::To(daemon, kDaemonRole, options.token));
  Admin admin(connection.channel());
  TP_ASSIGN_OR_RETURN(const auto response, Ask({connection, options.timeout}, admin,
                                               &Admin::ListSaves, v1::ListSavesRequest()));
  return std::vector(response.saves().begin(), response.saves().end());
}

}  // namespace tiepoint
