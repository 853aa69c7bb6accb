#include "ui/page_data.h"

#include <algorithm>
#include <memory>
#include <ranges>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/run/many_runs.h"
#include "stats/history.h"
#include "store/catalogue/line.h"
#include "store/names.h"

namespace tiepoint::ui {
namespace {

constexpr int kRowsAtOnce = 100;
constexpr size_t kNamesInBrief = 5;
constexpr size_t kKeptBackends = 64;

// The first rows of a list, and how many it has.
template <typename Items, typename ToJson>
Json FirstOf(const Items& items, ToJson to_json) {
  Json rows = Json::array();
  for (const auto& item : std::views::take(items, kRowsAtOnce)) rows.push_back(to_json(item));
  return {{"count", items.size()}, {"rows", std::move(rows)}};
}

Json PageOfTensors(const std::vector<TensorInfo>& tensors, const PageData::Query& query) {
  Json rows = Json::array();
  int64_t count = 0;
  for (const TensorInfo& tensor : tensors) {
    if (!absl::StrContains(JoinPath(tensor.part, tensor.name), query.find)) continue;
    if (count++ >= query.from && rows.size() < kRowsAtOnce) rows.push_back(JsonOf(tensor));
  }
  return {{"count", count}, {"rows", std::move(rows)}};
}

}  // namespace

absl::StatusOr<std::shared_ptr<RunBackend>> PageData::BackendOf(const std::string& run) {
  // No name may climb out of the target. A symbolic link that its owner has made is followed.
  for (const std::string_view word : absl::StrSplit(run, '/')) {
    if (run != kThisRun && (word.empty() || word.starts_with('.') || absl::StrContains(word, '\0')))
      return absl::InvalidArgumentError(absl::StrCat(Quote(run), " cannot name a run"));
  }
  {
    const absl::MutexLock lock(mutex_);
    if (const auto found = backends_.find(run); found != backends_.end()) return found->second;
  }
  TP_ASSIGN_OR_RETURN(auto backend, MakeBackend(TargetOfRun(target_, run), connect_));
  const absl::MutexLock lock(mutex_);
  if (backends_.size() >= kKeptBackends) backends_.clear();
  return backends_[run] = std::move(backend);
}

absl::StatusOr<std::shared_ptr<const CheckpointReader>> PageData::Open(
    RunBackend& run, const v1::Checkpoint& summary) {
  {
    const absl::MutexLock lock(mutex_);
    if (opened_ != nullptr && opened_->info().id == summary.manifest().id() &&
        opened_->info().path == summary.path()) {
      return opened_;
    }
  }
  TP_ASSIGN_OR_RETURN(auto reader, run.Open(summary, /*holds=*/false, {}));
  const absl::MutexLock lock(mutex_);
  return opened_ = std::move(reader);
}

void PageData::NoteDamage(const std::string& id, std::string damage) {
  const absl::MutexLock lock(mutex_);
  damage_by_id_[id] = std::move(damage);
}

Json PageData::BriefOf(Info info) {
  {
    const absl::MutexLock lock(mutex_);
    const auto found = damage_by_id_.find(info.id);
    if (found != damage_by_id_.end() && info.damage.empty()) info.damage = found->second;
  }
  const size_t diverged = info.diverged.size();
  info.diverged.resize(std::min(diverged, kNamesInBrief));
  info.ties.clear();
  info.nan.reset();
  Json json = JsonOf(info);
  json["diverged_count"] = diverged;
  for (const auto& [name, value] : info.metrics) json["metrics"][name] = JsonOf(value);
  return json;
}

absl::StatusOr<Json> PageData::Runs(const Query& /*query*/) {
  TP_ASSIGN_OR_RETURN(const auto runs,
                      SummariseRunsOf(target_, connect_, [](int64_t) { return absl::OkStatus(); }));
  Json json = JsonOf(runs);
  json["target"] = target_;
  return json;
}

absl::StatusOr<Json> PageData::Run(const Query& query) {
  TP_ASSIGN_OR_RETURN(const auto run, BackendOf(query.run));
  const RetryScope retries({.timeout = connect_.timeout});
  TP_ASSIGN_OR_RETURN(const v1::RunSummary summary, run->Summarise());
  TP_ASSIGN_OR_RETURN(const RunListing listing, run->List(/*checks_files=*/true));
  Json json = {{"target", target_}, {"summary", JsonOf(summary)}};
  const Listed* resumed = StrippedInTheWay(listing.checkpoints) == nullptr
                              ? Latest(listing.checkpoints, /*with_state=*/true)
                              : nullptr;
  json["resumes_from"] = resumed == nullptr ? Json() : Json(resumed->summary.name());
  json["checkpoints"] = Json::array();
  for (const auto& one : listing.checkpoints) {
    json["checkpoints"].push_back(BriefOf(ToInfo(one->summary)));
    json["checkpoints"].back()["on_line"] = one->summary.on_line();
  }
  json["rollbacks"] = Json::array();
  for (const v1::Rollback& one : listing.rollbacks)
    json["rollbacks"].push_back({{"sequence", one.sequence()}, {"target", one.target_sequence()}});
  return json;
}

absl::StatusOr<Json> PageData::Contents(const Query& query) {
  TP_ASSIGN_OR_RETURN(const auto run, BackendOf(query.run));
  const RetryScope retries({.timeout = connect_.timeout});
  // Only a listing tells of missing files, and has those whose manifest cannot be read.
  TP_ASSIGN_OR_RETURN(const RunListing listing, run->List(/*checks_files=*/true));
  const auto found = std::ranges::find(listing.checkpoints, query.checkpoint,
                                       [](const auto& one) { return one->summary.name(); });
  if (found == listing.checkpoints.end())
    return absl::NotFoundError(absl::StrCat("there is no checkpoint ", Quote(query.checkpoint)));
  const v1::Checkpoint& summary = (*found)->summary;
  Info info = ToInfo(summary);
  Json json = {{"target", target_},
               {"verifying", verifying_.StateOf(JoinPath(query.run, query.checkpoint) + info.id)}};
  if (summary.has_manifest()) {
    const auto reader = Open(*run, summary);
    if (absl::IsDataLoss(reader.status())) {
      NoteDamage(info.id, std::string(reader.status().message()));
    } else {
      TP_RETURN_IF_ERROR(reader.status());
      json["tensors"] = PageOfTensors((*reader)->tensors(), query);
    }
    json["ties"] = FirstOf(info.ties, [](const TieGroup& tie) {
      return Json{{"part", tie.part}, {"names", FirstOf(tie.names, std::identity())}};
    });
    json["files"] = FirstOf(summary.manifest().files(), [](const v1::StoredFile& file) {
      return Json{{"path", file.path()}, {"size", file.size()}};
    });
  }
  json["info"] = BriefOf(std::move(info));
  return json;
}

absl::StatusOr<Json> PageData::StartVerifying(const Query& query) {
  TP_ASSIGN_OR_RETURN(const auto run, BackendOf(query.run));
  TP_RETURN_IF_ERROR(CheckName("checkpoint", query.checkpoint));
  const RetryScope retries({.timeout = connect_.timeout});
  TP_ASSIGN_OR_RETURN(const v1::Checkpoint summary,
                      run->Get(query.checkpoint, /*with_state=*/false));
  const CheckpointRef same(summary.name(), summary.manifest().id());
  verifying_.Start(JoinPath(query.run, query.checkpoint) + same.id,
                   [this, run, same](const Progress& progress) -> absl::StatusOr<Json> {
                     const RetryScope retries({.timeout = connect_.timeout});
                     const absl::Status status = run->Verify(same, {}, progress);
                     if (!absl::IsDataLoss(status)) TP_RETURN_IF_ERROR(status);
                     NoteDamage(same.id, std::string(status.message()));
                     return Json(status.ok());
                   });
  return Json::object();
}

absl::StatusOr<Json> PageData::Stats(const Query& query) { return stats_.StateOf(query.run); }

absl::StatusOr<Json> PageData::StartStats(const Query& query) {
  TP_RETURN_IF_ERROR(BackendOf(query.run).status());
  stats_.Start(query.run, [this, query](const Progress& progress) -> absl::StatusOr<Json> {
    const auto only = [&](const std::string& part, const std::string& name) {
      return absl::StrContains(JoinPath(part, name), query.find);
    };
    TP_ASSIGN_OR_RETURN(const History history, HistoryOf(TargetOfRun(target_, query.run), connect_,
                                                         query.last, only, progress));
    Json checkpoints = Json::array();
    for (const Info& info : history.checkpoints) {
      if (!info.damage.empty()) NoteDamage(info.id, info.damage);
      checkpoints.push_back(BriefOf(info));
    }
    const auto to_json = [&](const History::Series& series) { return JsonOf(series, history); };
    return Json{{"checkpoints", std::move(checkpoints)},
                {"tensors", FirstOf(history.tensors, to_json)}};
  });
  return Json::object();
}

}  // namespace tiepoint::ui
