#include "server/coordinator/save_runner.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/coordinator/agreement.h"
#include "server/coordinator/read_back.h"
#include "server/coordinator/write_scheduler.h"
#include "shard/plan/outline.h"
#include "shard/value/bounded_parse.h"
#include "shard/value/value_merge.h"
#include "tiepoint/shard/errors.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {
namespace {

// 70 TB with the usual window size. What is kept for each window is not within the memory budget.
constexpr int64_t kMaxWindows = 1 << 24;

// Each lost writer costs one attempt.
constexpr int kMostAttempts = 8;
// GPFS's largest block.
constexpr int64_t kLargestStep = 16 << 20;

absl::StatusOr<WindowSizes> WindowSizesFor(const ServerOptions& options, Storage& storage,
                                           const Attempt& attempt, size_t writers) {
  const int64_t window = options.window_size;
  // An object store numbers the parts of a file, and some want them all of one size.
  if (!storage.traits().is_file_system) return WindowSizes{window, window};
  // By default 64 KiB. No kernel has larger pages, so no two hosts write to one page.
  const WindowSizes finest{window, options.block_size / 4};
  if (writers == 1 || attempt.files().empty()) return finest;
  // Hosts that share a stripe of Lustre or a block of GPFS contend for its lock.
  TP_ASSIGN_OR_RETURN(const FileStatus file, storage.Stat(attempt.files().front().path));
  const int64_t step =
      std::clamp(file.block_size, finest.step, std::max(kLargestStep, finest.step));
  const bool fits = step % finest.step == 0 && (window % step == 0 || step % window == 0);
  return fits ? WindowSizes{window, step} : finest;
}

absl::StatusOr<MergePlan> MergeLayouts(Collective& call, const std::vector<Arrival>& arrivals) {
  std::vector<v1::OwnBoxes> ranks(arrivals.size());
  std::map<uint64_t, std::string> outlines;
  std::set<int> lowest;
  const auto of_rank = [](int rank) { return absl::StrCat("the layout of rank ", rank); };
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    if (const absl::Status status = ParseDeclared(*arrivals[rank].boxes, ranks[rank]); !status.ok())
      return InContext(of_rank(rank), status);
    if (outlines.try_emplace(ranks[rank].outline()).second) lowest.insert(rank);
  }
  TP_ASSIGN_OR_RETURN(auto fetched, call.FetchOutlines(std::move(lowest)));
  for (auto& [rank, outline] : fetched) {
    if (IdOfOutline(outline) != ranks[rank].outline())
      return absl::DataLossError(absl::StrCat(of_rank(rank), " was damaged on the way"));
    outlines[ranks[rank].outline()] = std::move(outline);
  }
  return MergePlan::Of(ranks, outlines);
}

}  // namespace

bool IsOutOfRoom(const absl::Status& status) {
  return absl::IsResourceExhausted(status) && KindOf(status) == ErrorKind::kStorage;
}

absl::Status SaveRunner::Run(Collective& call, const std::vector<Arrival>& arrivals,
                             const std::shared_ptr<SavePolicy>& policy, SaveRecord& record,
                             v1::Verdict& verdict) {
  const absl::Cleanup count_out = [&] { --saves_; };
  if (++saves_ > options_.max_saves) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the limit of ", options_.max_saves, " saves at once has been reached"));
  }
  TP_RETURN_IF_ERROR(call.Enter(v1::SaveProgress::PHASE_PLANNING));
  const absl::Time start = absl::Now();
  TP_ASSIGN_OR_RETURN(v1::Value values, Plan(call, arrivals, *policy));
  record.planning = absl::Now() - start;
  // Wait for the cleaner, as this save may need the room of what was pruned last.
  cleaner_.AwaitIdle(CleanerWait(call));
  TP_ASSIGN_OR_RETURN(const CommitRequest request, policy->Admit());

  TP_RETURN_IF_ERROR(Survey(call, *policy));
  TP_ASSIGN_OR_RETURN(Streamed streamed, Write(call, arrivals, *policy, request, record));
  TP_ASSIGN_OR_RETURN(
      Contents contents,
      policy->ContentsOf({plan_->merge, plan_->files, streamed.written, std::move(streamed.digests),
                          std::move(values), call.Nans(), options_.block_size}));
  const absl::Time written = absl::Now();

  TP_RETURN_IF_ERROR(policy->BeforeCommit(request.name, streamed.attempt->id()));
  TP_RETURN_IF_ERROR(call.Enter(v1::SaveProgress::PHASE_COMMITTING));
  TP_ASSIGN_OR_RETURN(v1::Checkpoint committed, streamed.attempt->Commit(std::move(contents)));
  call.NoteCommitted(committed);
  policy->NoteCommitted(committed);
  cleaner_.Add({std::move(streamed.attempt), committed.name(),
                [policy, committed] { return policy->Prune(committed); }, call.timeout()});
  cleaner_.AwaitPruned(CleanerWait(call));

  *verdict.mutable_checkpoint() = std::move(committed);
  v1::Timings& timings = *verdict.mutable_timings();
  timings.set_waiting_us(absl::ToInt64Microseconds(record.waiting));
  timings.set_writing_us(absl::ToInt64Microseconds(written - start));
  timings.set_committing_us(absl::ToInt64Microseconds(absl::Now() - written));
  timings.set_writers(record.writers);
  return absl::OkStatus();
}

absl::Status SaveRunner::Survey(Collective& call, const SavePolicy& policy) {
  // Skip the survey if the replicas were equal in the job's last save.
  if (drifted_ && drifted_->empty()) return absl::OkStatus();
  const MergePlan& merge = plan_without_drift_->merge;
  const Witnesses asked = merge.Survey(drifted_.value_or(TensorNames()));
  if (std::ranges::all_of(asked, [](const auto& own) { return own.empty(); }))
    return absl::OkStatus();
  const std::string id = RandomId();
  call.Watch(id, nullptr, 0);
  TP_RETURN_IF_ERROR(call.Enter(v1::SaveProgress::PHASE_STREAMING));
  for (int rank = 0; rank < std::ssize(asked); ++rank) {
    v1::Assignment assignment;
    assignment.set_attempt(id);
    assignment.set_is_survey(true);
    assignment.mutable_witness()->Assign(asked[rank].begin(), asked[rank].end());
    call.Assign(rank, std::move(assignment));
  }
  TP_ASSIGN_OR_RETURN(const auto digests, call.AwaitReports());
  TP_ASSIGN_OR_RETURN(std::vector<Split> splits, merge.FindSplits(asked, digests));
  return PlanFor(std::move(splits), policy);
}

absl::Status SaveRunner::PlanFor(std::vector<Split> splits, const SavePolicy& policy) {
  const MergePlan& merge = plan_without_drift_->merge;
  TensorNames& drifted = drifted_.emplace();
  for (const Split& split : splits) {
    const MergedTensor& tensor = merge.tensors()[split.tensor];
    drifted.emplace(tensor.part, tensor.names[0].name);
  }
  if (splits == splits_) return absl::OkStatus();
  if (splits.empty()) {
    plan_ = plan_without_drift_;
  } else {
    TP_ASSIGN_OR_RETURN(MergePlan with_copies, merge.With(splits));
    TP_ASSIGN_OR_RETURN(FilePlan files, policy.PlanFiles(with_copies));
    TP_RETURN_IF_ERROR(CheckSize(files));
    plan_ = std::make_shared<SavePlan>(std::move(with_copies), std::move(files));
  }
  splits_ = std::move(splits);
  write_plan_.reset();
  return absl::OkStatus();
}

absl::StatusOr<SaveRunner::Streamed> SaveRunner::Write(Collective& call,
                                                       const std::vector<Arrival>& arrivals,
                                                       const SavePolicy& policy,
                                                       const CommitRequest& request,
                                                       SaveRecord& record) {
  const MergePlan& merge = plan_without_drift_->merge;
  // The first pass yields every digest, so a second pass is planned for the true splits.
  for (int pass = 0; pass < 2; ++pass) {
    absl::StatusOr<Streamed> streamed = Stream(call, arrivals, request, record);
    if (IsOutOfRoom(streamed.status()) && policy.MakeRoom()) {
      call.VoidAttempt();
      TP_RETURN_IF_ERROR(EmptyTrash(run_));
      streamed = Stream(call, arrivals, request, record);
    }
    TP_RETURN_IF_ERROR(streamed.status());
    TP_ASSIGN_OR_RETURN(streamed->digests, call.AwaitReports());
    TP_ASSIGN_OR_RETURN(std::vector<Split> splits,
                        merge.FindSplits(merge.witnesses(), streamed->digests));
    const bool was_right = splits == splits_;
    TP_RETURN_IF_ERROR(PlanFor(std::move(splits), policy));
    if (was_right) return streamed;
    call.VoidAttempt();
    streamed->attempt.reset();
    // Free the void attempt's room. Whoever empties the trash next reports a failure.
    EmptyTrash(run_).IgnoreError();
  }
  return MismatchError("the replicas changed while they were being saved");
}

absl::Duration SaveRunner::CleanerWait(const Collective& call) const {
  return std::min(options_.prune_wait, call.timeout() / 4);
}

absl::Status SaveRunner::CheckSize(const FilePlan& files) const {
  const auto too_large = [&](std::string_view what, int64_t bytes, int64_t windows) {
    return absl::ResourceExhaustedError(absl::StrCat(what, " would take ", FormatBytes(bytes),
                                                     ", more than the limit of ",
                                                     FormatBytes(windows * options_.window_size)));
  };
  if (files.bytes / options_.window_size > kMaxWindows)
    return too_large("the checkpoint", files.bytes, kMaxWindows);
  const int64_t most_windows = run_.storage().traits().most_windows;
  for (const PlannedFile& file : files.files) {
    if (file.size > most_windows * options_.window_size) {
      return too_large(absl::StrCat("the object ", Quote(file.path)), file.size, most_windows);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Value> SaveRunner::Plan(Collective& call, const std::vector<Arrival>& arrivals,
                                           const SavePolicy& policy) {
  const int64_t max_file_size = SaveOf(arrivals.front().request).max_file_size();
  if (plan_ != nullptr && max_file_size == planned_file_size_ &&
      std::ranges::equal(arrivals, planned_boxes_, {}, &Arrival::boxes)) {
    TP_RETURN_IF_ERROR(CheckSize(plan_->files));
    return MergeRankValues(arrivals);
  }
  plan_ = plan_without_drift_ = nullptr;
  splits_.clear();
  write_plan_.reset();
  planned_boxes_.clear();
  planned_file_size_ = max_file_size;
  for (const Arrival& arrival : arrivals) planned_boxes_.push_back(arrival.boxes);
  TP_ASSIGN_OR_RETURN(MergePlan merge, MergeLayouts(call, arrivals));
  TP_ASSIGN_OR_RETURN(FilePlan files, policy.PlanFiles(merge));
  plan_ = plan_without_drift_ = std::make_shared<SavePlan>(std::move(merge), std::move(files));
  TP_RETURN_IF_ERROR(CheckSize(plan_->files));
  return MergeRankValues(arrivals);
}

absl::StatusOr<v1::Value> SaveRunner::MergeRankValues(const std::vector<Arrival>& arrivals) const {
  const absl::flat_hash_set<std::string_view> state_names = plan_->merge.StateNames();
  std::vector<std::string_view> values;
  values.reserve(arrivals.size());
  for (const Arrival& arrival : arrivals) values.emplace_back(arrival.values);
  return MergeValues(values, [&](std::string_view name) { return state_names.contains(name); });
}

absl::StatusOr<WriterRegistry::Writers> SaveRunner::AwaitWriters(Collective& call) const {
  WriterRegistry::Writers writers;
  while ((writers = registry_.Present()).empty()) {
    TP_RETURN_IF_ERROR(call.Enter(v1::SaveProgress::PHASE_WAITING_FOR_WRITERS));
    absl::SleepFor(absl::Milliseconds(20));
  }
  if (one_writer_only_) writers.resize(1);
  return writers;
}

absl::StatusOr<WriterRegistry::Writers> SaveRunner::ChooseWriters(
    const WriterRegistry::Writers& writers, const Attempt& attempt,
    const std::vector<Arrival>& arrivals, SaveRecord& record) {
  std::vector<std::string> hosts;
  for (const auto& writer : writers) hosts.push_back(writer->host);
  TP_ASSIGN_OR_RETURN(const WindowSizes sizes,
                      WindowSizesFor(options_, run_.storage(), attempt, writers.size()));
  if (write_plan_ == nullptr || hosts != write_plan_hosts_ || sizes != write_plan_->sizes()) {
    const absl::Time start = absl::Now();
    std::vector<std::string> rank_hosts;
    rank_hosts.reserve(arrivals.size());
    for (const Arrival& arrival : arrivals) rank_hosts.push_back(arrival.host);
    write_plan_ = std::make_unique<WritePlan>(plan_, sizes, Hosts(hosts, rank_hosts));
    write_plan_hosts_ = std::move(hosts);
    record.planning += absl::Now() - start;
  }
  WriterRegistry::Writers chosen;
  for (const WritePlan::Share& share : write_plan_->shares())
    chosen.push_back(writers[share.writer]);
  record.writers = static_cast<int>(chosen.size());
  return chosen;
}

absl::StatusOr<SaveRunner::Streamed> SaveRunner::Stream(Collective& call,
                                                        const std::vector<Arrival>& arrivals,
                                                        const CommitRequest& request,
                                                        SaveRecord& record) {
  for (int tries = 1;; ++tries) {
    TP_ASSIGN_OR_RETURN(const WriterRegistry::Writers present, AwaitWriters(call));
    TP_ASSIGN_OR_RETURN(auto attempt, Attempt::Begin(run_, request, plan_->files));
    TP_ASSIGN_OR_RETURN(const WriterRegistry::Writers writers,
                        ChooseWriters(present, *attempt, arrivals, record));
    TP_RETURN_IF_ERROR(call.Enter(v1::SaveProgress::PHASE_WAITING_FOR_MEMORY));
    const auto scheduler = std::make_shared<WriteScheduler>(options_, registry_, writers,
                                                            *write_plan_, call.timeout());
    scheduler->LogRetriesTo([run = run_](const std::string& message) { run.Log(message); });
    call.Watch(attempt->id(), scheduler, plan_->files.bytes);
    absl::StatusOr<std::vector<WrittenFile>> written = scheduler->Run(
        *attempt, id_, [&] { Assign(call, attempt->id(), writers, record.world_size); },
        [&] { call.VoidAttempt(); });
    if (!written.ok()) {
      if (!scheduler->lost_a_writer() || tries == kMostAttempts) return written.status();
      const std::string_view loss = written.status().message();
      const std::string message =
          absl::StrCat(loss, "; saving ", Quote(request.name), " again without it");
      run_.Log(message);
      run_.Warn(loss, message);
      continue;
    }
    Streamed streamed{std::move(attempt), *std::move(written)};
    const absl::Status kept = ReadBack(writers, streamed);
    if (kept.ok()) return streamed;
    if (!absl::IsDataLoss(kept) || writers.size() == 1) return kept;
    one_writer_only_ = true;
    run_.Warn("one writer", absl::StrCat(kept.message(), "; saving ", Quote(request.name),
                                         " again, and from now on, with one writer"));
  }
}

absl::Status SaveRunner::ReadBack(const WriterRegistry::Writers& writers,
                                  const Streamed& streamed) const {
  const bool only_own = writers.size() == 1 && writers.front()->address.empty();
  // An object store has checked each part.
  if (only_own || !run_.storage().traits().is_file_system) return absl::OkStatus();
  return ReadBackShares(run_.storage(), *write_plan_, streamed.attempt->files(), streamed.written,
                        options_.block_size);
}

void SaveRunner::Assign(Collective& call, const std::string& attempt,
                        const WriterRegistry::Writers& writers, int world_size) const {
  if (!call.Enter(v1::SaveProgress::PHASE_STREAMING).ok()) return;
  const absl::Duration grace = registry_.Grace();
  for (int rank = 0; rank < world_size; ++rank) {
    v1::Assignment assignment;
    assignment.set_attempt(attempt);
    assignment.set_writer_grace_ms(absl::ToInt64Milliseconds(grace));
    for (const int share : write_plan_->SharesOf(rank))
      assignment.add_writers(writers[share]->address);
    const std::vector<int32_t>& witness = plan_->merge.witnesses()[rank];
    assignment.mutable_witness()->Assign(witness.begin(), witness.end());
    call.Assign(rank, std::move(assignment));
  }
}

}  // namespace tiepoint
