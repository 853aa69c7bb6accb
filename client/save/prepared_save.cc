#include "client/save/prepared_save.h"

#include <string_view>

#include "absl/strings/str_cat.h"
#include "base/posix.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/load/checkpoint_reader.h"
#include "shard/limits.h"
#include "store/names.h"

namespace tiepoint {

absl::StatusOr<PreparedSave> PreparedSave::Of(std::string_view name, const State& state,
                                              const SaveOptions& options, v1::Save of_job) {
  TP_RETURN_IF_ERROR(CheckName("checkpoint", name));
  if (options.metrics.size() > kMaxMetrics) {
    return absl::ResourceExhaustedError(
        absl::StrCat(options.metrics.size(), " metrics are more than the limit of ", kMaxMetrics));
  }
  PreparedSave save{std::move(of_job)};
  save.request.set_name(name);
  if (options.step) save.request.set_step(*options.step);
  for (const auto& [metric, value] : options.metrics) {
    if (!IsUtf8(metric) || metric.size() > kMaxTensorNameBytes) {
      return absl::InvalidArgumentError(absl::StrCat("the metric name ", Quote(metric),
                                                     " is not UTF-8 of at most ",
                                                     kMaxTensorNameBytes, " bytes"));
    }
    (*save.request.mutable_metrics())[metric] = value;
  }
  save.request.set_overwrite(options.overwrite);
  save.request.set_max_file_size(options.max_file_size);
  save.request.set_umask(Umask());
  if (options.replaces)
    save.request.mutable_replaces()->mutable_paths()->Assign(options.replaces->begin(),
                                                             options.replaces->end());
  TP_ASSIGN_OR_RETURN(save.declaration, Declaration::Of(state));
  return save;
}

absl::StatusOr<Info> PreparedSave::Run(Session& session, const WaitOptions& wait) const {
  v1::Arrive arrive;
  *arrive.mutable_save() = request;
  TP_ASSIGN_OR_RETURN(const v1::Verdict verdict,
                      session.Call(std::move(arrive), declaration, wait));
  Info info = ToInfo(verdict.checkpoint());
  if (verdict.has_timings()) {
    const v1::Timings& timings = verdict.timings();
    info.timings = {.waiting = absl::Microseconds(timings.waiting_us()),
                    .writing = absl::Microseconds(timings.writing_us()),
                    .committing = absl::Microseconds(timings.committing_us()),
                    .bytes = info.size,
                    .writers = timings.writers()};
  }
  return info;
}

}  // namespace tiepoint
