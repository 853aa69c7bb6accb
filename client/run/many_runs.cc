#include "client/run/many_runs.h"

#include <string>
#include <string_view>
#include <vector>

#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/run/ask.h"
#include "client/run/run_backend.h"
#include "client/run/target.h"
#include "store/catalogue/catalogue.h"
#include "store/open_storage.h"
#include "tiepoint/v1/admin.grpc.pb.h"

namespace tiepoint {
namespace {

using Admin = v1::AdminService::Stub;

// Asks for all pages, and returns their runs.
template <typename Item, typename Request, typename Response>
absl::StatusOr<std::vector<Item>> AskForRuns(const Address& daemon, const ConnectOptions& options,
                                             grpc::Status (Admin::*method)(grpc::ClientContext*,
                                                                           const Request&,
                                                                           Response*)) {
  TP_ASSIGN_OR_RETURN(const Connection connection,
                      Connection::To(daemon, kDaemonRole, options.token));
  Admin admin(connection.channel());
  std::vector<Item> runs;
  Request request;
  do {
    TP_ASSIGN_OR_RETURN(const auto page,
                        Ask({connection, options.timeout}, admin, method, request));
    runs.insert(runs.end(), page.runs().begin(), page.runs().end());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return runs;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ListDaemonRuns(const Address& daemon,
                                                        const ConnectOptions& options) {
  return AskForRuns<std::string>(daemon, options, &Admin::ListRuns);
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

absl::StatusOr<std::vector<v1::RunSummary>> SummariseRunsOf(std::string_view target,
                                                            const ConnectOptions& options,
                                                            const SearchProgress& progress) {
  TP_RETURN_IF_ERROR(CheckTimeout(options.timeout));
  TP_ASSIGN_OR_RETURN(const Target parsed, Target::Parse(target));
  if (parsed.daemon && parsed.run.empty())
    return AskForRuns<v1::RunSummary>(*parsed.daemon, options, &Admin::SummariseRuns);
  if (parsed.daemon) {
    TP_ASSIGN_OR_RETURN(const auto run, MakeBackend(target, options));
    TP_ASSIGN_OR_RETURN(v1::RunSummary summary, run->Summarise());
    summary.set_name(kThisRun);
    return std::vector{summary};
  }
  const RetryScope retries({.timeout = options.timeout});
  TP_ASSIGN_OR_RETURN(const auto storage, OpenStorage(parsed.run));
  if (storage->traits().is_file_system && !storage->Exists("").value_or(true))
    return absl::NotFoundError(absl::StrCat("there is no folder ", Quote(target)));
  TP_RETURN_IF_ERROR(Catalogue(storage, "").CheckIsRun());
  return SummariseRuns(storage, progress);
}

std::string TargetOfRun(std::string_view target, std::string_view name) {
  return name == kThisRun ? std::string(target) : JoinPath(target, name);
}

}  // namespace tiepoint
