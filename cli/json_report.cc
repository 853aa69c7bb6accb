#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include "cli/report.h"
#include "json/to_json.h"
#include "shard/geometry/checksum.h"

namespace tiepoint {
namespace {

Json KindOf(const std::optional<TensorInfo>& tensor) {
  return tensor ? Json{{"dtype", DTypeName(tensor->dtype)}, {"shape", tensor->shape}} : Json();
}

class JsonReport : public Report {
 public:
  JsonReport(std::ostream& out, Selection selection)
      : out_(out), selection_(std::move(selection)) {}

  void List(const std::vector<ListedRow>& listings) override {
    Json json = Json::array();
    for (const auto& [run, info] : listings) {
      json.push_back(JsonOf(info));
      if (run) json.back()["run"] = *run;
    }
    Print(json);
  }

  void Show(const Checkpoint& checkpoint) override {
    Json tensors = Json::array();
    for (const TensorInfo& tensor : checkpoint.tensors()) {
      if (selection_.Includes(tensor.part, tensor.name)) tensors.push_back(JsonOf(tensor));
    }
    Json files = Json::array();
    for (const FileInfo& file : checkpoint.files()) {
      files.push_back(
          {{"path", file.path}, {"size", file.size}, {"checksum", FormatChecksum(file.checksum)}});
    }
    Json json = JsonOf(checkpoint.info());
    json["tensors"] = std::move(tensors);
    json["files"] = std::move(files);
    json["metadata"][""] = checkpoint.notes("").metadata;
    for (const std::string& part : checkpoint.info().parts)
      json["metadata"][part] = checkpoint.notes(part).metadata;
    Print(json);
  }

  void Saves(const std::vector<v1::SaveProgress>& saves) override {
    Json json = Json::array();
    for (const v1::SaveProgress& save : saves) json.push_back(JsonOf(save));
    Print(json);
  }

  void Runs(const std::vector<v1::RunSummary>& runs) override { Print(JsonOf(runs)); }

  void Stats(const std::vector<TensorStats>& tensors) override {
    Json json = Json::array();
    for (const TensorStats& one : tensors) json.push_back(JsonOf(one));
    Print(json);
  }

  // One tensor at a time, and on one line, since there can be millions of numbers.
  void Changes(const History& history) override {
    Json checkpoints = Json::array();
    for (const Info& info : history.checkpoints) checkpoints.push_back(JsonOf(info));
    out_ << "{\"checkpoints\": " << Dump(checkpoints, 2) << ",\n\"tensors\": [";
    for (const char* before = "\n  "; const History::Series& series : history.tensors)
      out_ << std::exchange(before, ",\n  ") << Dump(JsonOf(series, history), -1);
    out_ << "\n]}\n" << std::flush;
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
                             {"largest", JsonOf(one.largest)},
                             {"mean", JsonOf(one.mean)}});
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
  void Print(const Json& json) { out_ << Dump(json, 2) << '\n' << std::flush; }

  std::ostream& out_;
  const Selection selection_;
};

}  // namespace

std::unique_ptr<Report> MakeJsonReport(std::ostream& out, Selection selection) {
  return std::make_unique<JsonReport>(out, std::move(selection));
}

}  // namespace tiepoint
