#include "json/to_json.h"

#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "shard/geometry/checksum.h"

namespace tiepoint {
namespace {

std::string Rfc3339(absl::Time time) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", time, absl::UTCTimeZone());
}

std::string Rfc3339(const google::protobuf::Timestamp& time) {
  return Rfc3339(absl::FromUnixSeconds(time.seconds()) + absl::Nanoseconds(time.nanos()));
}

}  // namespace

Json JsonOf(std::optional<double> number) {
  if (!number) return {};
  if (std::isfinite(*number)) return *number;
  if (std::isnan(*number)) return "NaN";
  return *number > 0 ? "Infinity" : "-Infinity";
}

Json JsonOf(const Info& info) {
  Json json = {{"name", info.name}, {"path", info.path}, {"pinned", info.pinned}};
  if (!info.damage.empty()) json["damage"] = info.damage;
  // Its manifest cannot be read.
  if (info.sequence == 0) return json;
  json["copied"] = info.copied;
  json["id"] = info.id;
  json["sequence"] = info.sequence;
  json["time"] = Rfc3339(info.time);
  json["step"] = info.step ? Json(*info.step) : Json();
  json["metrics"] = info.metrics;
  json["size"] = info.size;
  json["world_size"] = info.world_size;
  json["parts"] = info.parts;
  json["ties"] = Json::array();
  for (const TieGroup& tie : info.ties)
    json["ties"].push_back({{"part", tie.part}, {"names", tie.names}});
  json["rescued"] = info.rescued;
  json["abandoned"] = info.abandoned;
  json["stripped"] = info.stripped;
  json["averaged"] = info.averaged;
  json["diverged"] = Json::array();
  for (const TensorName& name : info.diverged)
    json["diverged"].push_back({{"part", name.part}, {"name", name.name}});
  json["nan"] = info.nan ? Json::array() : Json();
  for (const TensorName& name : info.nan.value_or(std::vector<TensorName>()))
    json["nan"].push_back({{"part", name.part}, {"name", name.name}});
  return json;
}

Json JsonOf(const TensorInfo& tensor) {
  return {{"part", tensor.part},
          {"name", tensor.name},
          {"dtype", DTypeName(tensor.dtype)},
          {"shape", tensor.shape},
          {"kept_name", tensor.kept_name},
          {"file", tensor.file},
          {"offset", tensor.offset},
          {"size", tensor.size},
          {"checksum", FormatChecksum(tensor.checksum)},
          {"differs", tensor.differs}};
}

Json JsonOf(const TensorStats& stats) {
  return {{"part", stats.tensor->part},
          {"name", stats.tensor->name},
          {"dtype", DTypeName(stats.tensor->dtype)},
          {"shape", stats.tensor->shape},
          {"rms", stats.values.rms},
          {"largest", stats.values.largest},
          {"non_finite", stats.values.non_finite}};
}

Json JsonOf(const History::Series& series, const History& history) {
  const auto each = [&](auto measure) {
    Json values = Json::array();
    for (const std::optional<Magnitudes>& point : series.points)
      values.push_back(point ? Json((*point).*measure) : Json());
    return values;
  };
  return {{"part", series.name.part},
          {"name", series.name.name},
          {"change", JsonOf(series.change)},
          {"at", series.change > 1 ? Json(history.checkpoints[series.at].name) : Json()},
          {"rms", each(&Magnitudes::rms)},
          {"largest", each(&Magnitudes::largest)},
          {"non_finite", each(&Magnitudes::non_finite)}};
}

Json JsonOf(const v1::SaveProgress& save) {
  return {{"run", save.run()},
          {"name", save.name()},
          {"world_size", save.world_size()},
          {"phase", PhaseName(save.phase())},
          {"start_time", Rfc3339(save.start_time())},
          {"bytes_done", save.bytes_done()},
          {"bytes_total", save.bytes_total()},
          {"missing_ranks", std::vector(save.missing_ranks().begin(), save.missing_ranks().end())}};
}

Json JsonOf(const v1::RunSummary& run) {
  Json json = {{"name", run.name()},
               {"checkpoints", run.checkpoints()},
               {"damaged", run.damaged()},
               {"size", run.size()},
               {"state_size", run.state_size()},
               {"last", nullptr},
               {"trainer", nullptr},
               {"saves", Json::array()}};
  if (run.has_last()) {
    json["last"] = {{"name", run.last().name()},
                    {"step", run.last().has_step() ? Json(run.last().step()) : Json()},
                    {"time", Rfc3339(run.last().time())}};
  }
  if (run.has_trainer()) {
    json["trainer"] = {{"who", run.trainer().who()},
                       {"idle_seconds", static_cast<double>(run.trainer().idle_ms()) / 1000}};
  }
  for (const v1::SaveProgress& save : run.saves()) json["saves"].push_back(JsonOf(save));
  if (run.has_failure()) json["error"] = run.failure().message();
  return json;
}

Json JsonOf(const std::vector<v1::RunSummary>& runs) {
  Json each = Json::array();
  int64_t checkpoints = 0;
  int64_t size = 0;
  int64_t state_size = 0;
  for (const v1::RunSummary& run : runs) {
    each.push_back(JsonOf(run));
    checkpoints += run.checkpoints();
    size += run.size();
    state_size += run.state_size();
  }
  return {{"runs", std::move(each)},
          {"total",
           {{"runs", runs.size()},
            {"checkpoints", checkpoints},
            {"size", size},
            {"state_size", state_size}}}};
}

std::string Dump(const Json& json, int indent) {
  return json.dump(indent, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

std::string PhaseName(v1::SaveProgress::Phase phase) {
  return absl::AsciiStrToLower(
      absl::StrReplaceAll(v1::SaveProgress::Phase_Name(phase), {{"PHASE_", ""}, {"_", " "}}));
}

}  // namespace tiepoint
