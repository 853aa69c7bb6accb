// The client's side of the admin and reader services.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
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
#include "client/run/ask.h"
#include "client/run/run_backend.h"
#include "client/session/stall_timer.h"
#include "rpc/client_stream.h"
#include "rpc/connection.h"
#include "rpc/protocol.h"
#include "rpc/status.h"
#include "store/open_storage.h"
#include "tiepoint/shard/errors.h"
#include "tiepoint/v1/admin.grpc.pb.h"
#include "tiepoint/v1/reader.grpc.pb.h"

namespace tiepoint {
namespace {

using Admin = v1::AdminService::Stub;
using Reader = v1::ReaderService::Stub;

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
      CopyCord(response.data(), out.first(request.length()));
      out = out.subspan(request.length());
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

class RemoteWatch : public CommitWatch {
 public:
  RemoteWatch(Connection connection, const std::string& run) : connection_(std::move(connection)) {
    request_.set_run(run);
  }

  bool Wait(absl::Duration limit) override {
    // A daemon that is down, or refuses, is not asked again at once.
    if (!stream_ || (stream_->End() && Clock::now() - opened_ > std::chrono::seconds(1))) Open();
    wake_.Wait(limit);
    if (!stream_->Receive()) return false;
    stream_->Send(request_);
    return true;
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Stream = ClientStream<v1::WatchRequest, v1::WatchResponse>;

  void Open() {
    opened_ = Clock::now();
    stream_ = std::make_unique<Stream>(
        connection_.peer(), wake_, [&](grpc::ClientContext* context, auto* reactor) {
          connection_.Authorize(*context);
          Reader(connection_.channel()).async()->Watch(context, reactor);
        });
    stream_->Send(request_);
  }

  const Connection connection_;
  v1::WatchRequest request_;
  Clock::time_point opened_;
  WakeSignal wake_;
  std::unique_ptr<Stream> stream_;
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

  absl::StatusOr<RunListing> List(bool checks_files) override {
    RunListing listing;
    v1::ListCheckpointsRequest request;
    request.set_run(run_);
    request.set_unchecked(!checks_files);
    do {
      TP_ASSIGN_OR_RETURN(const auto page, Ask(line_, admin_, &Admin::ListCheckpoints, request));
      TP_RETURN_IF_ERROR(CheckProtocol(page.protocol(), line_.connection.peer(), "this client"));
      for (const v1::Checkpoint& one : page.checkpoints())
        listing.checkpoints.push_back(std::make_shared<Listed>("", one));
      listing.rollbacks.insert(listing.rollbacks.end(), page.rollbacks().begin(),
                               page.rollbacks().end());
      request.set_page_token(page.next_page_token());
    } while (!request.page_token().empty());
    return listing;
  }

  absl::StatusOr<v1::Checkpoint> Get(const CheckpointRef& wanted, bool with_state) override {
    auto request = About<v1::DescribeCheckpointRequest>(wanted);
    request.set_page_size(-1);
    request.set_with_state(with_state);
    TP_ASSIGN_OR_RETURN(const auto response,
                        Ask(line_, admin_, &Admin::DescribeCheckpoint, request));
    TP_RETURN_IF_ERROR(CheckProtocol(response.protocol(), line_.connection.peer(), "this client"));
    for (const std::string& warning : response.warnings()) warn()(warning, warning);
    return response.checkpoint();
  }

  absl::StatusOr<v1::ListFilesResponse> ListFiles(const CheckpointRef& wanted) override {
    Reader reader(line_.connection.channel());
    return Ask(line_, reader, &Reader::ListFiles, About<v1::ListFilesRequest>(wanted));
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
        [line = line_, about = About<v1::ReadFileRequest>(summary.stored_name())](
            std::string_view path, Caching) -> absl::StatusOr<std::unique_ptr<ReadableFile>> {
          v1::ReadFileRequest request = about;
          request.set_path(path);
          auto file = std::make_unique<RemoteFile>(line, std::move(request));
          TP_RETURN_IF_ERROR(file->Open());
          return file;
        },
        /*nearby=*/false, setting);
  }

  std::unique_ptr<Lease> Hold(v1::HoldRequest request) override {
    request.set_run(run_);
    request.set_protocol(kProtocol);
    auto hold = std::make_unique<RemoteHold>(line_, request);
    if (const absl::Status refusal = hold->refusal(); !refusal.ok() && !IsConnectionLost(refusal)) {
      warn()("hold", absl::StrCat("checkpoint ", Quote(request.name()),
                                  " may be pruned while it is open: ", refusal.message()));
    }
    if (hold->unprotected()) return nullptr;
    return hold;
  }

  std::unique_ptr<CommitWatch> Watch() override {
    return std::make_unique<RemoteWatch>(line_.connection, run_);
  }

  absl::Status Verify(const CheckpointRef& wanted, const WaitOptions& wait,
                      const ProgressFn& progress) override {
    return AskWithProgress(line_, admin_, &Admin::VerifyCheckpoint,
                           About<v1::VerifyCheckpointRequest>(wanted), wait, progress)
        .status();
  }

  absl::StatusOr<v1::Checkpoint> Strip(const CheckpointRef& wanted, const WaitOptions& wait,
                                       const ProgressFn& progress) override {
    // A daemon of an earlier release would only say that it has no such call.
    TP_RETURN_IF_ERROR(Get(wanted, /*with_state=*/false).status());
    TP_ASSIGN_OR_RETURN(const auto last,
                        AskWithProgress(line_, admin_, &Admin::StripCheckpoint,
                                        About<v1::StripCheckpointRequest>(wanted), wait, progress));
    return last.checkpoint();
  }

  absl::StatusOr<v1::RunSummary> Summarise() override {
    v1::SummariseRunsRequest request;
    request.set_run(run_);
    TP_ASSIGN_OR_RETURN(const auto page, Ask(line_, admin_, &Admin::SummariseRuns, request));
    return page.runs().empty() ? v1::RunSummary() : page.runs(0);
  }

  absl::Status Delete(const CheckpointRef& wanted) override {
    return Ask(line_, admin_, &Admin::DeleteCheckpoint, About<v1::DeleteCheckpointRequest>(wanted))
        .status();
  }

  absl::Status SetPinned(const CheckpointRef& wanted, bool pinned) override {
    auto request = About<v1::SetPinRequest>(wanted);
    request.set_pinned(pinned);
    return Ask(line_, admin_, &Admin::SetPin, request).status();
  }

  absl::Status PruneNamed(std::string_view name) override {
    return Tell(
        Ask(line_, admin_, &Admin::PruneCheckpoint, About<v1::PruneCheckpointRequest>(name)));
  }

  absl::Status Prune(const v1::Retention& retention) override {
    v1::PruneRunRequest request;
    request.set_run(run_);
    *request.mutable_retention() = retention;
    return Tell(Ask(line_, admin_, &Admin::PruneRun, request));
  }

  absl::StatusOr<v1::Checkpoint> RollBack(const CheckpointRef& target) override {
    // A daemon of an earlier release would only say that it has no such call.
    TP_RETURN_IF_ERROR(Get(target, /*with_state=*/false).status());
    TP_ASSIGN_OR_RETURN(const auto response,
                        Ask(line_, admin_, &Admin::RollBack, About<v1::RollBackRequest>(target)));
    return response.checkpoint();
  }

  absl::Status CopyRollback(const v1::Rollback& rollback) override {
    v1::CopyRollbackRequest request;
    request.set_run(run_);
    *request.mutable_rollback() = rollback;
    return Ask(line_, admin_, &Admin::CopyRollback, request).status();
  }

  absl::Status CheckSaveName(const v1::Save& save) override {
    auto request = About<v1::CheckSaveNameRequest>(save.name());
    request.set_overwrite(save.overwrite());
    request.set_replaces(save.has_replaces());
    return Ask({line_.connection, std::min(line_.timeout, absl::Seconds(5))}, admin_,
               &Admin::CheckSaveName, request)
        .status();
  }

 private:
  template <typename Request>
  Request About(const CheckpointRef& checkpoint) const {
    Request request;
    request.set_run(run_);
    request.set_name(checkpoint.name);
    if constexpr (requires { request.id(); }) request.set_id(checkpoint.id);
    return request;
  }

  // Passes on what pruning has had to say.
  template <typename Response>
  absl::Status Tell(const absl::StatusOr<Response>& response) const {
    TP_RETURN_IF_ERROR(response.status());
    for (const std::string& warning : response->warnings()) warn()(warning, warning);
    for (const std::string& event : response->events()) log()(event);
    return absl::OkStatus();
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

}  // namespace tiepoint
