#include <cmath>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "cli/report.h"
#include "shard/geometry/checksum.h"

namespace tiepoint {
namespace {

using Json = nlohmann::ordered_json;

std::string Rfc3339(absl::Time time) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", time, absl::UTCTimeZone());
}

Json Summary(const Info& info) {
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
  json["diverged"] = Json::array();
  for (const TensorName& name : info.diverged)
    json["diverged"].push_back({{"part", name.part}, {"name", name.name}});
  json["nan"] = info.nan ? Json::array() : Json();
  for (const TensorName& name : info.nan.value_or(std::vector<TensorName>()))
    json["nan"].push_back({{"part", name.part}, {"name", name.name}});
  return json;
}

Json KindOf(const std::optional<TensorInfo>& tensor) {
  return tensor ? Json{{"dtype", DTypeName(tensor->dtype)}, {"shape", tensor->shape}} : Json();
}

// JSON has no number for a NaN or an infinity.
Json NumberOf(std::optional<double> number) {
  if (!number) return {};
  if (std::isfinite(*number)) return *number;
  return std::isnan(*number) ? "NaN" : "Infinity";
}

class JsonReport : public Report {
 public:
  JsonReport(std::ostream& out, Selection selection)
      : out_(out), selection_(std::move(selection)) {}

  void List(const std::vector<ListedRow>& listings) override {
    Json json = Json::array();
    for (const auto& [run, info] : listings) {
      json.push_back(Summary(info));
      if (run) json.back()["run"] = *run;
    }
    Print(json);
  }

  void Show(const Checkpoint& checkpoint) override {
    Json tensors = Json::array();
    for (const TensorInfo& tensor : checkpoint.tensors()) {
      if (!selection_.Includes(tensor.part, tensor.name)) continue;
      tensors.push_back({{"part", tensor.part},
                         {"name", tensor.name},
                         {"dtype", DTypeName(tensor.dtype)},
                         {"shape", tensor.shape},
                         {"kept_name", tensor.kept_name},
                         {"file", tensor.file},
                         {"offset", tensor.offset},
                         {"size", tensor.size},
                         {"checksum", FormatChecksum(tensor.checksum)},
                         {"differs", tensor.differs}});
    }
    Json files = Json::array();
    for (const FileInfo& file : checkpoint.files()) {
      files.push_back(
          {{"path", file.path}, {"size", file.size}, {"checksum", FormatChecksum(file.checksum)}});
    }
    Json json = Summary(checkpoint.info());
    json["tensors"] = std::move(tensors);
    json["files"] = std::move(files);
    json["metadata"][""] = checkpoint.notes("").metadata;
    for (const std::string& part : checkpoint.info().parts)
      json["metadata"][part] = checkpoint.notes(part).metadata;
    Print(json);
  }

  void Saves(const std::vector<v1::SaveProgress>& saves) override {
    Json json = Json::array();
    for (const v1::SaveProgress& save : saves) {
      json.push_back({{"run", save.run()},
                      {"name", save.name()},
                      {"world_size", save.world_size()},
                      {"phase", PhaseName(save.phase())},
                      {"start_time", Rfc3339(absl::FromUnixSeconds(save.start_time().seconds()))},
                      {"bytes_done", save.bytes_done()},
                      {"bytes_total", save.bytes_total()},
                      {"missing_ranks",
                       std::vector(save.missing_ranks().begin(), save.missing_ranks().end())}});
    }
    Print(json);
  }

  void Differences(const Comparison& comparison) override {
    Json differences = Json::array();
    for (const Difference& one : comparison.differences) {
      const TensorInfo& either = one.first ? *one.first : *one.second;
      differences.push_back({{"part", either.part},
                             {"name", either.name},
                             {"a", KindOf(one.first)},
                             {"b", KindOf(one.second)},
                             {"differing", one.differing},
                             {"compared", one.compared},
                             {"largest", NumberOf(one.largest)},
                             {"mean", NumberOf(one.mean)}});
    }
    Json json = {{"same", comparison.same}, {"different", std::move(differences)}};
    const auto text = [](const std::optional<std::string>& one) {
      return one ? Json(*one) : Json();
    };
    for (const MetadataDifference& one : comparison.metadata) {
      json["metadata"].push_back(
          {{"part", one.part}, {"key", one.key}, {"a", text(one.first)}, {"b", text(one.second)}});
    }
    Print(json);
  }

  void Path(const Info& info) override { Print({{"name", info.name}, {"path", info.path}}); }

  void Done(const std::string& deed, const std::string& checkpoint) override {
    Print({{deed, checkpoint}});
  }

  void Failed(const absl::Status& status) override {
    Print({{"error", status.message()}, {"code", absl::StatusCodeToString(status.code())}});
  }

 private:
  // A folder's path need not be UTF-8.
  void Print(const Json& json) {
    out_ << json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) << '\n'
         << std::flush;
  }

  std::ostream& out_;
  const Selection selection_;
};

}  // namespace

std::unique_ptr<Report> MakeJsonReport(std::ostream& out, Selection selection) {
  return std::make_unique<JsonReport>(out, std::move(selection));
}

}  // namespace tiepoint
