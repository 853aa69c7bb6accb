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
#include "tiepoint/shard/errors.h"

namespace tiepoint {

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
  if (holds) {
    setting.hold =
        std::make_shared<OpenHold>([self, id = summary.manifest().id(), name = summary.name()] {
          return self->Hold(id, name);
        });
  }
  const RetryScope retries(RetryLimitOf(wait, timeout_, log_));
  auto reader = OpenFiles(summary, setting);
  if (!reader.ok()) return WithAdvice(summary.name(), reader.status());
  return reader;
}

absl::Status RunBackend::WithAdvice(const std::string& name, const absl::Status& failure) {
  if (!absl::IsDataLoss(failure) || KindOf(failure) != ErrorKind::kNone) return failure;
  const absl::StatusOr<std::vector<v1::Checkpoint>> listed = List();
  if (!listed.ok()) return failure;
  const auto whole = std::find_if(listed->rbegin(), listed->rend(), [&](const auto& other) {
    return other.name() != name && !other.has_damage();
  });
  if (whole == listed->rend()) {
    return absl::DataLossError(
        absl::StrCat(failure.message(), "; the run has no other whole checkpoint"));
  }
  return absl::DataLossError(
      absl::StrCat(failure.message(), "; the last one whose files are all there is ",
                   Quote(whole->name()), ". To go on from that, clear the way with `tiepoint rm ",
                   Quote(JoinPath(target_, name)), "`"));
}

}  // namespace tiepoint
