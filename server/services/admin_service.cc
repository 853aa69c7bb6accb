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
#include "rpc/protocol.h"
#include "server/access.h"
#include "server/services/services.h"
#include "store/admin/overview.h"
#include "store/admin/run_admin.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/commit.h"
#include "store/catalogue/rollback.h"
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

template <typename Response>
ProgressFn ProgressTo(grpc::ServerWriter<Response>& writer) {
  return [&writer](int64_t done, int64_t total) {
    Response progress;
    progress.set_bytes_done(done);
    progress.set_bytes_total(total);
    return writer.Write(progress) ? absl::OkStatus() : absl::CancelledError("the caller has gone");
  };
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

  grpc::Status SummariseRuns(grpc::ServerContext* context, const v1::SummariseRunsRequest* request,
                             v1::SummariseRunsResponse* response) override {
    return WithAccess(options_, context, Access::kRead, [&]() -> absl::Status {
      std::vector<v1::RunSummary> runs;
      if (request->run().empty()) {
        TP_ASSIGN_OR_RETURN(runs, tiepoint::SummariseRuns(options_.storage, [&](int64_t) {
                              return context->IsCancelled() ? absl::CancelledError("given up")
                                                            : absl::OkStatus();
                            }));
      } else {
        TP_ASSIGN_OR_RETURN(const Catalogue run, runs_.Open(request->run()));
        TP_ASSIGN_OR_RETURN(runs.emplace_back(), RunAdmin(run).Summarise());
        runs.back().set_name(request->run());
      }
      for (const v1::SaveProgress& save : coordinator_.Saves()) {
        auto run = std::ranges::lower_bound(runs, save.run(), {}, &v1::RunSummary::name);
        if (run == runs.end() || run->name() != save.run()) {
          // A run has no folder before its first save begins to write.
          if (!request->run().empty()) continue;
          run = runs.emplace(run);
          run->set_name(save.run());
        }
        *run->add_saves() = save;
      }
      const auto key_of = [](const v1::RunSummary& run) { return run.name(); };
      FillPage(runs, *request, *response, key_of, [&](const v1::RunSummary& run) {
        return (*response->add_runs() = run).ByteSizeLong();
      });
      return absl::OkStatus();
    });
  }

  grpc::Status ListCheckpoints(grpc::ServerContext* context,
                               const v1::ListCheckpointsRequest* request,
                               v1::ListCheckpointsResponse* response) override {
    return WithAccess(options_, context, Access::kRead, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const Catalogue run, runs_.Open(request->run()));
      TP_ASSIGN_OR_RETURN(const Catalogue::Checked all, run.List(!request->unchecked()));
      const std::vector<Listed>& checkpoints = all.checkpoints;
      response->set_protocol(kProtocol);
      if (request->page_token().empty())
        response->mutable_rollbacks()->Assign(all.rollbacks.begin(), all.rollbacks.end());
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
      TP_ASSIGN_OR_RETURN(
          const Listed found,
          run.GetReadable(ReferenceTo(request->name(), request->id()), request->with_state()));
      response->set_protocol(kProtocol);
      if (request->page_token().empty()) *response->mutable_checkpoint() = found.summary;
      if (request->page_size() < 0) return absl::OkStatus();
      TP_ASSIGN_OR_RETURN(const StoredCheckpoint checkpoint, RunAdmin(run).Open(found));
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
      return RunAdmin(run).Verify(ReferenceTo(request->name(), request->id()), ProgressTo(*writer));
    });
  }

  grpc::Status StripCheckpoint(grpc::ServerContext* context,
                               const v1::StripCheckpointRequest* request,
                               grpc::ServerWriter<v1::StripCheckpointResponse>* writer) override {
    return WithAccess(options_, context, Access::kWrite, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const Catalogue run, runs_.Open(request->run()));
      v1::StripCheckpointResponse last;
      TP_ASSIGN_OR_RETURN(
          *last.mutable_checkpoint(),
          RunAdmin(run).Strip(ReferenceTo(request->name(), request->id()), ProgressTo(*writer)));
      writer->Write(last);
      return absl::OkStatus();
    });
  }

  grpc::Status DeleteCheckpoint(grpc::ServerContext* context,
                                const v1::DeleteCheckpointRequest* request,
                                v1::DeleteCheckpointResponse* /*response*/) override {
    return WithAccess(options_, context, Access::kWrite, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const Catalogue run, runs_.Open(request->run()));
      return Delete(run, ReferenceTo(request->name(), request->id()));
    });
  }

  grpc::Status PruneCheckpoint(grpc::ServerContext* context,
                               const v1::PruneCheckpointRequest* request,
                               v1::PruneCheckpointResponse* response) override {
    return WithAccess(options_, context, Access::kWrite, [&]() -> absl::Status {
      return Pruning(request->run(), *response,
                     [&](const RunAdmin& run) { return run.PruneNamed(request->name()); });
    });
  }

  grpc::Status PruneRun(grpc::ServerContext* context, const v1::PruneRunRequest* request,
                        v1::PruneRunResponse* response) override {
    return WithAccess(options_, context, Access::kWrite, [&]() -> absl::Status {
      return Pruning(request->run(), *response,
                     [&](const RunAdmin& run) { return run.Prune(request->retention()); });
    });
  }

  grpc::Status RollBack(grpc::ServerContext* context, const v1::RollBackRequest* request,
                        v1::RollBackResponse* response) override {
    return WithAccess(options_, context, Access::kWrite, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const Catalogue run, runs_.Open(request->run()));
      // A caller that has given up must not find the rollback made later.
      std::unique_ptr<TrainerLease> lease;
      TP_ASSIGN_OR_RETURN(
          *response->mutable_checkpoint(),
          tiepoint::RollBack(
              run, ReferenceTo(request->name(), request->id()),
              {.who = "a rollback", .is_wanted = [&] { return !context->IsCancelled(); }}, lease));
      return absl::OkStatus();
    });
  }

  grpc::Status CopyRollback(grpc::ServerContext* context, const v1::CopyRollbackRequest* request,
                            v1::CopyRollbackResponse* /*response*/) override {
    return WithAccess(options_, context, Access::kWrite, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const Catalogue run, runs_.Open(request->run()));
      return tiepoint::CopyRollback(run, request->rollback());
    });
  }

  grpc::Status CheckSaveName(grpc::ServerContext* context, const v1::CheckSaveNameRequest* request,
                             v1::CheckSaveNameResponse* /*response*/) override {
    return WithAccess(options_, context, Access::kRead, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const Catalogue run, runs_.Open(request->run()));
      CommitRequest save{request->name(), request->overwrite()};
      if (request->replaces()) save.replaces.emplace();
      return ChooseDestination(run, save).status();
    });
  }

  grpc::Status SetPin(grpc::ServerContext* context, const v1::SetPinRequest* request,
                      v1::SetPinResponse* /*response*/) override {
    return WithAccess(options_, context, Access::kWrite, [&]() -> absl::Status {
      TP_ASSIGN_OR_RETURN(const Catalogue run, runs_.Open(request->run()));
      return SetPinned(run, ReferenceTo(request->name(), request->id()), request->pinned());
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

  template <typename Response>
  absl::Status Pruning(const std::string& name, Response& response,
                       absl::FunctionRef<absl::Status(const RunAdmin&)> prune) const {
    TP_ASSIGN_OR_RETURN(const Catalogue run, OpenWithWarnings(name, response));
    return prune(
        RunAdmin(run.WithEvents([&](const std::string& event) { response.add_events(event); })));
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
