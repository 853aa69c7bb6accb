#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "server/access.h"
#include "server/services/services.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/commit.h"
#include "store/format/stored_checkpoint.h"
#include "store/format/verify.h"
#include "tiepoint/v1/admin.grpc.pb.h"

namespace tiepoint {
namespace {

// Adds the items whose keys follow the request's token, and sets the next token. The items are in
// the order of their keys. Since a token is a key, deleting or adding items between two pages
// neither skips nor repeats another. `add` returns the size of what it added.
template <typename Items, typename Request, typename Response, typename KeyOf, typename Add>
void FillPage(const Items& items, const Request& request, Response& response, KeyOf key_of,
              Add add) {
  constexpr int kMostItems = 1000;
  // Well within the 4 MiB that a stock client takes.
  constexpr size_t kMostBytes = 1 << 20;
  int room = request.page_size() > 0 ? std::min(request.page_size(), kMostItems) : kMostItems;
  size_t bytes = 0;
  auto item = std::ranges::upper_bound(items, request.page_token(), {}, key_of);
  for (; item != items.end() && room > 0 && bytes < kMostBytes; ++item, --room) {
    bytes += add(*item);
  }
  if (item != items.end()) response.set_next_page_token(key_of(*std::prev(item)));
}

class AdminService final : public v1::AdminService::Service {
 public:
  AdminService(const ServerOptions& options, RunCache& runs, const Coordinator& coordinator)
      : options_(options), runs_(runs), coordinator_(coordinator) {}

  grpc::Status ListRuns(grpc::ServerContext* context, const v1::ListRunsRequest* request,
                        v1::ListRunsResponse* response) override {
    return WithAccess(options_, context, Access::kRead, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const auto runs, tiepoint::ListRuns(options_.storage));
      FillPage(runs, *request, *response, std::identity(), [&](const std::string& run) {
        response->add_runs(run);
        return run.size();
      });
      return absl::OkStatus();
    });
  }

  grpc::Status ListCheckpoints(grpc::ServerContext* context,
                               const v1::ListCheckpointsRequest* request,
                               v1::ListCheckpointsResponse* response) override {
    return WithAccess(options_, context, Access::kRead, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const Catalogue run, runs_.Open(request->run()));
      TP_ASSIGN_OR_RETURN(const auto checkpoints, run.List());
      const auto key_of = [](const Listed& listed) { return listed.position; };
      FillPage(checkpoints, *request, *response, key_of, [&](const Listed& listed) {
        return (*response->add_checkpoints() = listed.summary).ByteSizeLong();
      });
      return absl::OkStatus();
    });
  }

  grpc::Status DescribeCheckpoint(grpc::ServerContext* context,
                                  const v1::DescribeCheckpointRequest* request,
                                  v1::DescribeCheckpointResponse* response) override {
    return WithAccess(options_, context, Access::kRead, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const Catalogue run, OpenWithWarnings(request->run(), *response));
      TP_ASSIGN_OR_RETURN(const Listed found, run.GetReadable(request->name()));
      if (request->page_token().empty()) *response->mutable_checkpoint() = found.summary;
      if (request->page_size() < 0) return absl::OkStatus();
      TP_ASSIGN_OR_RETURN(const StoredCheckpoint checkpoint, Open(found));
      const std::string& id = checkpoint.manifest().id();
      if (!request->page_token().empty() && !request->page_token().starts_with(id)) {
        return absl::AbortedError("that name now stands for another checkpoint; start again");
      }
      const std::vector<TableEntry>& table = checkpoint.table();
      const auto key_of = [&](const TableEntry& entry) {
        return absl::StrFormat("%s/%010d", id, &entry - table.data());
      };
      FillPage(table, *request, *response, key_of, [&](const TableEntry& entry) {
        auto& tensor = *response->add_tensors();
        tensor.set_part(entry.part);
        tensor.set_name(entry.name);
        tensor.set_dtype(DTypeName(entry.dtype));
        tensor.mutable_shape()->Assign(entry.shape.begin(), entry.shape.end());
        tensor.set_kept_name(table[entry.kept].name);
        tensor.set_file(checkpoint.manifest().files(entry.file).path());
        return tensor.ByteSizeLong();
      });
      return absl::OkStatus();
    });
  }

  grpc::Status VerifyCheckpoint(grpc::ServerContext* context,
                                const v1::VerifyCheckpointRequest* request,
                                grpc::ServerWriter<v1::VerifyCheckpointResponse>* writer) override {
    return WithAccess(options_, context, Access::kRead, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const Catalogue run, runs_.Open(request->run()));
      TP_ASSIGN_OR_RETURN(const Listed found, run.GetReadable(request->name()));
      const auto hold = run.Hold(found.summary.manifest().id(), found.summary.name());
      TP_ASSIGN_OR_RETURN(const StoredCheckpoint checkpoint, Open(found));
      return Verify(checkpoint, [&](int64_t done, int64_t total) {
        v1::VerifyCheckpointResponse progress;
        progress.set_bytes_done(done);
        progress.set_bytes_total(total);
        return writer->Write(progress) ? absl::OkStatus()
                                       : absl::CancelledError("the caller has gone");
      });
    });
  }

  grpc::Status DeleteCheckpoint(grpc::ServerContext* context,
                                const v1::DeleteCheckpointRequest* request,
                                v1::DeleteCheckpointResponse* /*response*/) override {
    return WithAccess(options_, context, Access::kWrite, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const Catalogue run, runs_.Open(request->run()));
      return Delete(run, request->name());
    });
  }

  grpc::Status PruneCheckpoint(grpc::ServerContext* context,
                               const v1::PruneCheckpointRequest* request,
                               v1::PruneCheckpointResponse* response) override {
    return WithAccess(options_, context, Access::kWrite, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const Catalogue run, OpenWithWarnings(request->run(), *response));
      return PruneNamed(
          run.WithEvents([&](const std::string& event) { response->add_events(event); }),
          request->name());
    });
  }

  grpc::Status SetPin(grpc::ServerContext* context, const v1::SetPinRequest* request,
                      v1::SetPinResponse* /*response*/) override {
    return WithAccess(options_, context, Access::kWrite, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const Catalogue run, runs_.Open(request->run()));
      return SetPinned(run, request->name(), request->pinned());
    });
  }

  grpc::Status ListSaves(grpc::ServerContext* context, const v1::ListSavesRequest* /*request*/,
                         v1::ListSavesResponse* response) override {
    return WithAccess(options_, context, Access::kRead, [&] {
      for (v1::SaveProgress& save : coordinator_.Saves()) *response->add_saves() = std::move(save);
      return absl::OkStatus();
    });
  }

 private:
  template <typename Response>
  absl::StatusOr<Catalogue> OpenWithWarnings(const std::string& name, Response& response) const {
    TP_ASSIGN_OR_RETURN(const Catalogue run, runs_.Open(name));
    return run.WithWarnings([&response](std::string_view, const std::string& message) {
      response.add_warnings(message);
    });
  }

  absl::StatusOr<StoredCheckpoint> Open(const Listed& found) const {
    return StoredCheckpoint::Open(OpenerFor(options_.storage, found.folder), found.summary.path(),
                                  found.summary.manifest().id());
  }

  const ServerOptions& options_;
  RunCache& runs_;
  const Coordinator& coordinator_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeAdminService(const ServerOptions& options, RunCache& runs,
                                                const Coordinator& coordinator) {
  return std::make_unique<AdminService>(options, runs, coordinator);
}

}  // namespace tiepoint
