#include "client/collective.h"

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "client/load/load_agreement.h"
#include "client/load/match.h"
#include "client/session/stall_timer.h"
#include "shard/limits.h"
#include "store/names.h"

namespace tiepoint {
namespace {

// Makes the call, or if this rank has failed, fails it for all.
absl::StatusOr<v1::Verdict> CallUnlessFailed(Session& session, const absl::Status& own,
                                             v1::Arrive arrive, const WaitOptions& wait) {
  if (own.ok()) return session.Call(std::move(arrive), wait);
  session.Abandon(own);
  return own;
}

// The OR of all ranks' flags, once all have got this far.
absl::StatusOr<std::string> Agree(Session& session, const absl::Status& own, std::string topic,
                                  std::string flags, const WaitOptions& wait,
                                  bool ends_load = false) {
  v1::Arrive arrive;
  arrive.mutable_agree()->set_topic(std::move(topic));
  arrive.mutable_agree()->set_flags(std::move(flags));
  arrive.mutable_agree()->set_ends_load(ends_load);
  TP_ASSIGN_OR_RETURN(v1::Verdict verdict, CallUnlessFailed(session, own, std::move(arrive), wait));
  return std::move(*verdict.mutable_flags());
}

std::string Topic(std::string_view verb, const Info& info) {
  return absl::StrCat(verb, " ", info.name, " (number ", info.sequence, ")");
}

}  // namespace

absl::StatusOr<PreparedSave> PreparedSave::Of(std::string_view name, const State& state,
                                              const SaveOptions& options,
                                              const v1::Retention& retention) {
  TP_RETURN_IF_ERROR(CheckName("checkpoint", name));
  if (options.metrics.size() > kMaxMetrics) {
    return absl::ResourceExhaustedError(
        absl::StrCat(options.metrics.size(), " metrics are more than the limit of ", kMaxMetrics));
  }
  PreparedSave save;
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
  *save.request.mutable_retention() = retention;
  TP_ASSIGN_OR_RETURN(save.declaration, Declaration::Of(state));
  return save;
}

absl::StatusOr<Info> PreparedSave::Run(Session& session, const WaitOptions& wait) const {
  TP_ASSIGN_OR_RETURN(const v1::Verdict verdict, session.Save(request, declaration, wait));
  return ToInfo(verdict.checkpoint());
}

absl::StatusOr<std::optional<Info>> FindLatestTogether(Session& session, const WaitOptions& wait) {
  v1::Arrive arrive;
  arrive.mutable_resolve()->set_name(kLatest);
  arrive.mutable_resolve()->set_allow_none(true);
  TP_ASSIGN_OR_RETURN(const v1::Verdict verdict, session.Call(std::move(arrive), wait));
  if (!verdict.has_checkpoint()) return std::nullopt;
  return ToInfo(verdict.checkpoint());
}

absl::StatusOr<std::shared_ptr<const CheckpointReader>> OpenTogether(Session& session,
                                                                     RunBackend& run,
                                                                     std::string_view name,
                                                                     const WaitOptions& wait) {
  v1::Arrive arrive;
  arrive.mutable_resolve()->set_name(name);
  TP_ASSIGN_OR_RETURN(const v1::Verdict verdict,
                      CallUnlessFailed(session, CheckNameOrLatest(name), std::move(arrive), wait));
  std::shared_ptr<const CheckpointReader> reader;
  // The coordinator holds it until the ranks do.
  const bool holds = session.rank() == 0 || session.CoordinatorHas(v1::CAPABILITY_SHARED_HOLDS);
  const absl::Status own = session.Persist(wait, [&]() -> absl::Status {
    TP_ASSIGN_OR_RETURN(reader, run.Open(verdict.checkpoint(), holds, wait));
    return absl::OkStatus();
  });
  const std::string topic = Topic("read the tables of", ToInfo(verdict.checkpoint()));
  TP_RETURN_IF_ERROR(Agree(session, own, topic, "", wait, /*ends_load=*/true).status());
  return reader;
}

absl::StatusOr<Loaded> LoadTogether(Session& session, int world_size,
                                    const CheckpointReader& reader, const State& destination,
                                    const LoadOptions& options) {
  const StoredCheckpoint& stored = reader.stored();
  const LoadAgreement agreement(stored, destination.values);
  absl::StatusOr<Match> match = Match::Of(stored, destination);
  absl::Status own = match.status();
  if (own.ok() && options.strict) own = match->RefuseMissing(stored);
  TP_ASSIGN_OR_RETURN(
      const std::string flags,
      Agree(session, own, Topic("load", reader.info()),
            own.ok() ? agreement.OwnFlags(*match, options.strict) : "", options.wait));
  Loaded loaded{reader.info()};
  TP_RETURN_IF_ERROR(agreement.Conclude(flags, loaded));
  loaded.missing = match->missing;
  loaded.split_ties = match->split_ties;

  const auto fill = [&]() -> absl::Status {
    if (options.with_values) {
      TP_ASSIGN_OR_RETURN(loaded.values, agreement.ReadValues(loaded.resized));
    }
    StallTimer timer(options.wait, absl::InfiniteDuration());
    return reader.Fill(*match, world_size > 1,
                       [&, seen = int64_t{0}](int64_t done, int64_t) mutable {
                         if (std::exchange(seen, done) != done) session.NoteProgress();
                         return timer.CheckInterrupt();
                       });
  };
  own = session.Persist(options.wait, [&] { return reader.Reading(options.wait, fill); });
  TP_RETURN_IF_ERROR(
      Agree(session, own, Topic("finish loading", reader.info()), "", options.wait).status());
  return loaded;
}

}  // namespace tiepoint
