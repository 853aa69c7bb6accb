#include "server/call_runner.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "shard/errors.h"
#include "shard/limits.h"
#include "shard/state.h"
#include "shard/status_macros.h"
#include "shard/status_proto.h"
#include "shard/text.h"
#include "shard/value_merge.h"
#include "store/manifest.h"
#include "store/names.h"

namespace tiepoint {
namespace {

// 70 TB with the usual window size. What is kept for each window is not within the memory budget.
constexpr int64_t kMaxWindows = 1 << 24;

// A mismatch error if the ranks give different descriptions. An empty one abstains.
absl::Status CheckAgreement(const std::vector<Arrival>& arrivals, std::string_view subject,
                            absl::FunctionRef<std::string(const v1::Arrive&)> describe) {
  std::map<std::string, std::vector<int>> ranks_by_choice;
  for (int rank = 0; rank < std::ssize(arrivals); ++rank) {
    ranks_by_choice[describe(arrivals[rank].request)].push_back(rank);
  }
  ranks_by_choice.erase("");
  if (ranks_by_choice.size() <= 1) return absl::OkStatus();
  std::vector<std::string> choices;
  choices.reserve(ranks_by_choice.size());
  for (const auto& [choice, ranks] : ranks_by_choice) {
    choices.push_back(absl::StrCat(choice, " on ", FormatRanks(ranks)));
  }
  return MismatchError(
      absl::StrCat("the ranks disagree on ", subject, ": ", FormatList(choices, "; ")));
}

absl::StatusOr<v1::Save> JoinSaveOptions(const std::vector<Arrival>& arrivals) {
  TP_RETURN_IF_ERROR(CheckAgreement(arrivals, "the step", [](const v1::Arrive& request) {
    return request.save().has_step() ? absl::StrCat(request.save().step()) : "";
  }));
  TP_RETURN_IF_ERROR(CheckAgreement(arrivals, "the options", [](const v1::Arrive& request) {
    const v1::Save& save = request.save();
    return absl::StrCat("overwrite=", save.overwrite() ? "true" : "false",
                        " max_file_size=", save.max_file_size());
  }));
  TP_RETURN_IF_ERROR(CheckAgreement(arrivals, "keep_last", [](const v1::Arrive& request) {
    return request.save().keep_last() > 0 ? absl::StrCat(request.save().keep_last()) : "";
  }));
  v1::Save joined = arrivals.front().request.save();
  for (const Arrival& arrival : arrivals) {
    const v1::Save& save = arrival.request.save();
    if (save.has_step()) joined.set_step(save.step());
    joined.set_keep_last(std::max(joined.keep_last(), save.keep_last()));
    joined.mutable_metrics()->insert(save.metrics().begin(), save.metrics().end());
    if (joined.metrics_size() > kMaxMetrics) {
      return absl::ResourceExhaustedError(
          absl::StrCat("there are more metrics than the limit of ", kMaxMetrics));
    }
  }
  return joined;
}

absl::StatusOr<std::string> JoinFlags(const std::vector<Arrival>& arrivals) {
  TP_RETURN_IF_ERROR(CheckAgreement(arrivals, "the number of flags", [](const v1::Arrive& request) {
    return absl::StrCat(request.agree().flags().size());
  }));
  std::string joined = arrivals.front().request.agree().flags();
  for (const Arrival& arrival : arrivals) {
    const std::string& flags = arrival.request.agree().flags();
    for (size_t i = 0; i < flags.size(); ++i) joined[i] = static_cast<char>(joined[i] | flags[i]);
  }
  return joined;
}

}  // namespace

void CallRunner::Run(Call& call) {
  const std::vector<Arrival> arrivals = call.TakeArrivals();
  if (arrivals.empty()) return;
  const absl::Time start = absl::Now();
  planning_ = absl::ZeroDuration();
  v1::Verdict verdict;
  const absl::Status status = Decide(call, arrivals, verdict);
  *verdict.mutable_status() = ToProto(status);
  const v1::Arrive& request = arrivals.front().request;
  const int64_t bytes = TotalSize(verdict.checkpoint().manifest());
  // After a failure the ranks may try again at once, and need the room.
  if (request.has_save() && !status.ok()) run_.EmptyTrash().IgnoreError();
  call.Finish(std::move(verdict));
  if (!request.has_save()) return;

  LOG_IF(INFO, options_.log_saves)
      << (status.ok() ? "saved " : "did not save ") << Quote(run_.Path(request.save().name()))
      << absl::StrFormat(" from %d ranks in %.3f s (planned in %.6f s): ", arrivals.size(),
                         absl::ToDoubleSeconds(absl::Now() - start),
                         absl::ToDoubleSeconds(planning_))
      << (status.ok() ? FormatBytes(bytes) : std::string(status.message()));
  if (const absl::Status emptied = run_.EmptyTrash(); !emptied.ok() && status.ok()) {
    LOG(WARNING) << "could not empty the trash: " << emptied.message();
  }
}

absl::Status CallRunner::Decide(Call& call, const std::vector<Arrival>& arrivals,
                                v1::Verdict& verdict) {
  TP_RETURN_IF_ERROR(CheckAgreement(arrivals, "what to do", PurposeOf));
  const v1::Arrive& request = arrivals.front().request;
  TP_RETURN_IF_ERROR(CheckAgreement(arrivals, "the kind of call", [](const v1::Arrive& other) {
    return absl::StrCat(other.purpose_case());
  }));
  if (request.has_save()) {
    TP_ASSIGN_OR_RETURN(*verdict.mutable_checkpoint(), Save(call, arrivals));
  } else if (request.has_agree()) {
    TP_ASSIGN_OR_RETURN(*verdict.mutable_flags(), JoinFlags(arrivals));
  } else if (request.resolve().allow_none()) {
    TP_ASSIGN_OR_RETURN(std::optional<Listed> latest, run_.Find(kLatest));
    if (latest) *verdict.mutable_checkpoint() = std::move(latest->summary);
  } else {
    TP_ASSIGN_OR_RETURN(Listed found, run_.GetReadable(request.resolve().name()));
    *verdict.mutable_checkpoint() = std::move(found.summary);
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Checkpoint> CallRunner::Save(Call& call, const std::vector<Arrival>& arrivals) {
  const int world_size = static_cast<int>(arrivals.size());
  TP_RETURN_IF_ERROR(call.Enter(v1::SaveProgress::PHASE_PLANNING));
  TP_ASSIGN_OR_RETURN(const v1::Save save, JoinSaveOptions(arrivals));
  const absl::Time start = absl::Now();
  TP_RETURN_IF_ERROR(Plan(arrivals, save.max_file_size()));
  planning_ = absl::Now() - start;
  TP_ASSIGN_OR_RETURN(v1::Value values, MergeRankValues(arrivals));
  const auto& [merge, files] = *plan_;

  TP_ASSIGN_OR_RETURN(const auto attempt,
                      Attempt::Begin(run_, save.name(), save.overwrite(), files.folders));
  TP_ASSIGN_OR_RETURN(const auto written, Stream(call, *attempt, world_size));
  TP_ASSIGN_OR_RETURN(const auto digests, call.AwaitReports());
  TP_ASSIGN_OR_RETURN(const auto checksums, TensorChecksums(merge, files, written));
  TP_RETURN_IF_ERROR(merge.CompareCopies(digests, checksums));

  TP_ASSIGN_OR_RETURN(Contents contents,
                      Contents::Of(merge, files, written, options_.block_size, std::move(values)));
  if (save.has_step()) contents.manifest.set_step(save.step());
  *contents.manifest.mutable_metrics() = save.metrics();
  contents.manifest.set_world_size(world_size);
  TP_RETURN_IF_ERROR(call.Enter(v1::SaveProgress::PHASE_COMMITTING));
  TP_ASSIGN_OR_RETURN(v1::Checkpoint committed, attempt->Commit(std::move(contents)));

  // The old ones leave the listing before the ranks hear, and their files go afterwards.
  if (const int keep = save.keep_last() > 0 ? save.keep_last() : options_.keep_last; keep > 0) {
    const absl::Status pruned = run_.Prune(keep);
    LOG_IF(WARNING, !pruned.ok()) << "could not prune: " << pruned.message();
  }
  return committed;
}

absl::Status CallRunner::Plan(const std::vector<Arrival>& arrivals, int64_t max_file_size) {
  if (plan_ != nullptr && max_file_size == planned_file_size_ &&
      std::ranges::equal(arrivals, planned_layouts_, {}, &Arrival::layout)) {
    return absl::OkStatus();
  }
  plan_.reset();
  planned_layouts_.clear();
  planned_file_size_ = max_file_size;
  std::vector<std::string_view> layouts;
  for (const Arrival& arrival : arrivals) {
    planned_layouts_.push_back(arrival.layout);
    layouts.emplace_back(*arrival.layout);
  }
  TP_ASSIGN_OR_RETURN(MergePlan merge, MergePlan::Of(layouts));
  TP_ASSIGN_OR_RETURN(FilePlan files, FilePlan::Of(merge, max_file_size));
  plan_ = std::make_shared<SavePlan>(std::move(merge), std::move(files));
  return absl::OkStatus();
}

absl::StatusOr<v1::Value> CallRunner::MergeRankValues(const std::vector<Arrival>& arrivals) const {
  absl::flat_hash_set<std::string_view> state_names;
  for (const MergedTensor& tensor : plan_->merge.tensors()) {
    if (tensor.part != kStatePart) continue;
    for (const MergedTensor::Name& name : tensor.names) state_names.insert(name.name);
  }
  std::vector<std::string_view> values;
  values.reserve(arrivals.size());
  for (const Arrival& arrival : arrivals) values.emplace_back(arrival.values);
  return MergeValues(values, [&](std::string_view name) { return state_names.contains(name); });
}

absl::StatusOr<std::vector<WrittenFile>> CallRunner::Stream(Call& call, const Attempt& attempt,
                                                            int world_size) {
  const int64_t total = plan_->files.bytes;
  if (total / options_.window_size > kMaxWindows) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the checkpoint would take ", FormatBytes(total), ", more than the limit of ",
                     FormatBytes(kMaxWindows * options_.window_size)));
  }
  std::vector<WindowPlace> places = CutIntoWindows(plan_->files, options_.window_size);
  std::unique_ptr<WindowPool> pool;
  while (pool == nullptr) {
    TP_RETURN_IF_ERROR(call.Enter(v1::SaveProgress::PHASE_WAITING_FOR_MEMORY));
    TP_ASSIGN_OR_RETURN(pool, writer_.budget().TryTake(this, std::ssize(places)));
    if (pool == nullptr) absl::SleepFor(absl::Milliseconds(10));
  }
  TP_RETURN_IF_ERROR(call.Enter(v1::SaveProgress::PHASE_STREAMING));

  const auto transfer =
      std::make_shared<Transfer>(options_, plan_, std::move(places), attempt.staging(), *pool);
  call.Watch(transfer, total);
  writer_.Add(attempt.id(), transfer);
  for (int rank = 0; rank < world_size; ++rank) {
    v1::Assignment assignment;
    assignment.set_attempt(attempt.id());
    assignment.set_sends(plan_->merge.Sends(rank));
    const std::vector<int32_t>& witness = plan_->merge.Witness(rank);
    assignment.mutable_witness()->Assign(witness.begin(), witness.end());
    call.Assign(rank, std::move(assignment));
  }
  absl::StatusOr<std::vector<WrittenFile>> written = transfer->Run();
  writer_.Remove(attempt.id());
  // After a failure, a rank that never answered might yet copy into the pool, so it is retired.
  if (written.ok()) writer_.budget().Keep(this, std::move(pool));
  return written;
}

}  // namespace tiepoint
