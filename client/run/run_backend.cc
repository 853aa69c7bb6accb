#include "client/run/run_backend.h"

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/run/target.h"
#include "client/session/stall_timer.h"
#include "rpc/connection.h"
#include "store/catalogue/line.h"
#include "store/names.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {

absl::Status CheckRef(const CheckpointRef& checkpoint) {
  TP_RETURN_IF_ERROR(CheckNameOrLatest(checkpoint.name));
  return IsUtf8(checkpoint.id) ? absl::OkStatus()
                               : absl::InvalidArgumentError("the id is not UTF-8");
}

RunBackend::RunBackend(std::string target, const ConnectOptions& options)
    : target_(std::move(target)),
      timeout_(options.timeout),
      warn_(OncePerTopic(options.on_warning)),
      log_(options.on_event ? options.on_event : [](const std::string&) {}) {}

absl::StatusOr<std::shared_ptr<RunBackend>> MakeBackend(std::string_view target,
                                                        const ConnectOptions& options) {
  TP_RETURN_IF_ERROR(CheckTimeout(options.timeout));
  TP_ASSIGN_OR_RETURN(Target parsed, Target::ParseRun(target));
  if (!parsed.daemon) return MakeStorageBackend(parsed.run, options);
  TP_ASSIGN_OR_RETURN(const Connection connection,
                      Connection::To(*parsed.daemon, kDaemonRole, options.token));
  return MakeServerBackend(connection, options, std::string(target), std::move(parsed.run));
}

absl::StatusOr<std::shared_ptr<const CheckpointReader>> RunBackend::Open(
    const v1::Checkpoint& summary, bool holds, const WaitOptions& wait) {
  const std::shared_ptr<RunBackend> self = shared_from_this();
  CheckpointReader::Setting setting{.timeout = timeout_, .log = log_};
  setting.advise = [self, name = summary.name()](const absl::Status& failure) {
    return self->WithAdvice(name, failure);
  };
  setting.list_files = [self, same = CheckpointRef(summary.name(), summary.manifest().id())] {
    return self->ListFiles(same);
  };
  if (holds) {
    v1::HoldRequest request;
    request.set_id(summary.manifest().id());
    request.set_name(summary.stored_name());
    setting.hold = std::make_shared<OpenHold>([self, request] { return self->Hold(request); });
  }
  const RetryScope retries(RetryLimitOf(wait, timeout_, log_));
  auto reader = OpenFiles(summary, setting);
  if (!reader.ok()) return WithAdvice(summary.name(), reader.status());
  return reader;
}

absl::Status RunBackend::WithAdvice(const std::string& name, const absl::Status& failure) {
  if (!absl::IsDataLoss(failure) || KindOf(failure) != ErrorKind::kNone) return failure;
  absl::StatusOr<RunListing> listed = List(/*checks_files=*/true);
  if (!listed.ok()) return failure;
  std::erase_if(listed->checkpoints, [&](const auto& one) {
    return one->summary.name() == name || one->summary.has_damage();
  });
  const Listed* whole = Latest(listed->checkpoints);
  if (whole == nullptr) {
    return absl::DataLossError(
        absl::StrCat(failure.message(), "; the run has no other whole checkpoint"));
  }
  return absl::DataLossError(absl::StrCat(
      failure.message(), "; the last one whose files are all there is ",
      Quote(whole->summary.name()), ". To go on from that, clear the way with `tiepoint rm ",
      Quote(JoinPath(target_, name)), "`"));
}

}  // namespace tiepoint
