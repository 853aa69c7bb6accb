#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "base/posix.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "rpc/server_stream.h"
#include "rpc/wire.h"
#include "server/access.h"
#include "server/services/reader_leases.h"
#include "server/services/services.h"
#include "store/catalogue/added_files.h"
#include "store/names.h"
#include "tiepoint/v1/reader.grpc.pb.h"

namespace tiepoint {
namespace {

// Bounds the memory of responses, however many ranks read at once. gRPC returns a buffer once it
// has been sent.
class ReadBuffers : public std::enable_shared_from_this<ReadBuffers> {
 public:
  // Reads into a buffer, and lends that out.
  absl::StatusOr<absl::Cord> Read(const ReadableFile& file, int64_t offset, int64_t length) {
    TP_ASSIGN_OR_RETURN(Mapping buffer, Take());
    const std::span<std::byte> bytes = buffer.bytes().first(length);
    const absl::Cord cord =
        absl::MakeCordFromExternal({reinterpret_cast<const char*>(bytes.data()), bytes.size()},
                                   [self = shared_from_this(), lent = std::move(buffer)]() mutable {
                                     self->Return(std::move(lent));
                                   });
    TP_RETURN_IF_ERROR(file.ReadAt(offset, bytes));
    return cord;
  }

 private:
  static constexpr int kBuffers = 8;
  // A frozen reader never returns its buffers. Once none has come back for this long, the others go
  // on with further ones.
  static constexpr absl::Duration kLongestStall = absl::Seconds(2);

  absl::StatusOr<Mapping> Take() {
    const auto has_room = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return lent_ < kBuffers + written_off_;
    };
    const absl::MutexLock lock(mutex_);
    for (int64_t seen = changes_;
         !mutex_.AwaitWithTimeout(absl::Condition(&has_room), kLongestStall); seen = changes_) {
      if (changes_ == seen) {
        written_off_ = lent_;
        ++changes_;
      }
    }
    if (free_.empty()) {
      TP_ASSIGN_OR_RETURN(Mapping fresh, Mapping::Create(kMaxReadBytes));
      free_.push_back(std::move(fresh));
    }
    Mapping buffer = std::move(free_.back());
    free_.pop_back();
    ++lent_;
    return buffer;
  }

  void Return(Mapping buffer) {
    const absl::MutexLock lock(mutex_);
    written_off_ = std::min(written_off_, --lent_);
    ++changes_;
    if (free_.size() < kBuffers) free_.push_back(std::move(buffer));
  }

  absl::Mutex mutex_;
  std::vector<Mapping> free_ ABSL_GUARDED_BY(mutex_);
  int lent_ ABSL_GUARDED_BY(mutex_) = 0;
  int written_off_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t changes_ ABSL_GUARDED_BY(mutex_) = 0;
};

class ReaderService final
    : public v1::ReaderService::WithCallbackMethod_Hold<
          v1::ReaderService::WithCallbackMethod_Watch<v1::ReaderService::Service>> {
 public:
  ReaderService(const ServerOptions& options, RunCache& runs, RunWatchers& watchers)
      : options_(options), runs_(runs), watchers_(watchers), leases_(runs) {}

  grpc::Status ReadFile(grpc::ServerContext* context, const v1::ReadFileRequest* request,
                        v1::ReadFileResponse* response) override {
    return WithAccess(options_, context, Access::kRead, [&]() -> absl::Status {
      if (request->offset() < 0 || request->length() < 0 || request->length() > kMaxReadBytes) {
        return absl::InvalidArgumentError(absl::StrCat("cannot read ", request->length(),
                                                       " bytes at ", request->offset(),
                                                       "; the limit is ", kMaxReadBytes));
      }
      TP_ASSIGN_OR_RETURN(const auto file, Open(*request));
      response->set_file_size(file->size());
      const int64_t length = std::min(request->length(), file->size() - request->offset());
      if (length <= 0) return absl::OkStatus();
      TP_ASSIGN_OR_RETURN(const absl::Cord data, buffers_->Read(*file, request->offset(), length));
      response->set_data(data);
      return absl::OkStatus();
    });
  }

  grpc::Status ListFiles(grpc::ServerContext* context, const v1::ListFilesRequest* request,
                         v1::ListFilesResponse* response) override {
    return WithAccess(options_, context, Access::kRead, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const Catalogue run, runs_.Open(request->run()));
      TP_ASSIGN_OR_RETURN(const Listed found,
                          run.GetReadable(ReferenceTo(request->name(), request->id())));
      TP_ASSIGN_OR_RETURN(*response, tiepoint::ListFiles(run.storage(), found));
      return absl::OkStatus();
    });
  }

  grpc::ServerBidiReactor<v1::HoldRequest, v1::HoldResponse>* Hold(
      grpc::CallbackServerContext* context) override {
    return ServerStream<v1::HoldRequest, v1::HoldResponse>::Serve<ReaderLeases::Stream>(
        CheckAccess(options_, *context, Access::kRead), leases_);
  }

  grpc::ServerBidiReactor<v1::WatchRequest, v1::WatchResponse>* Watch(
      grpc::CallbackServerContext* context) override {
    return ServerStream<v1::WatchRequest, v1::WatchResponse>::Serve<RunWatchers::Stream>(
        CheckAccess(options_, *context, Access::kRead), watchers_);
  }

 private:
  absl::StatusOr<std::unique_ptr<ReadableFile>> Open(const v1::ReadFileRequest& request) const {
    TP_ASSIGN_OR_RETURN(const Catalogue run, runs_.Open(request.run()));
    TP_RETURN_IF_ERROR(CheckName("checkpoint", request.name()));
    TP_RETURN_IF_ERROR(CheckFilePath(request.path()));
    // Only from a checkpoint, not from whatever else lies under the root.
    for (const auto& folder :
         {run.Path(request.name()), run.Path(kReplacedFolder, request.name())}) {
      TP_ASSIGN_OR_RETURN(const bool found, run.storage().Exists(JoinPath(folder, kManifestFile)));
      if (found) return run.storage().Open(JoinPath(folder, request.path()), Caching::kCached);
    }
    return absl::NotFoundError(absl::StrCat("there is no checkpoint ", Quote(request.name())));
  }

  const ServerOptions& options_;
  RunCache& runs_;
  RunWatchers& watchers_;
  ReaderLeases leases_;
  const std::shared_ptr<ReadBuffers> buffers_ = std::make_shared<ReadBuffers>();
};

}  // namespace

std::unique_ptr<grpc::Service> MakeReaderService(const ServerOptions& options, RunCache& runs,
                                                 RunWatchers& watchers) {
  return std::make_unique<ReaderService>(options, runs, watchers);
}

}  // namespace tiepoint
