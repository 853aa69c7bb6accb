#include "server/coordinator/collective_runner.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "server/coordinator/agreement.h"
#include "server/coordinator/read_back.h"
#include "server/coordinator/write_scheduler.h"
#include "tiepoint/shard/state.h"
#include "shard/value/value_merge.h"
#include "store/catalogue/retention.h"
#include "store/format/manifest.h"
#include "store/names.h"

namespace tiepoint {
namespace {

// 70 TB with the usual window size. What is kept for each window is not within the memory budget.
constexpr int64_t kMaxWindows = 1 << 24;

// Each lost writer costs one.
constexpr int kMostAttempts = 8;

WindowSizes WindowSizesFor(const ServerOptions& options, const Storage& storage,
                           const WriterRegistry::Writers& writers) {
  // An object store numbers the parts of a file, and some want them all of one size.
  if (!storage.traits().is_file_system) return {options.window_size, options.window_size};
  if (!std::ranges::all_of(writers, &WriterHandle::splits_blocks)) {
    return {options.window_size, options.block_size};
  }
  // By default 64 KiB. No kernel has larger pages, so no two hosts write to one page.
  return {options.window_size, options.block_size / 4};
}

}  // namespace

void CollectiveRunner::Run(Collective& call) {
  const std::vector<Arrival> arrivals = call.TakeArrivals();
  if (arrivals.empty()) return;
  const v1::Arrive& request = arrivals.front().request;
  // The call's own deadline ends the repeating.
  const RetryScope retries({.timeout = absl::InfiniteDuration(),
                            .given_up = [&] { return call.decided(); },
                            .on_try =
                                [&](const absl::Status& outcome) {
                                  call.NoteStorageTry(outcome);
                                  if (!outcome.ok())
                                    run_.Log(absl::StrCat("retrying: ", outcome.message()));
                                }});
  if (!request.has_agree() || request.agree().ends_load()) loading_.reset();
  const absl::Time start = absl::Now();
  record_ = {run_.Path(""), request.save().name(), static_cast<int>(arrivals.size())};
  record_.waiting = start - call.start();

  v1::Verdict verdict;
  rescue_.SettleEarlier(call.timeout(), [&] {
    call.NoteProgress();
    return !call.decided();
  });
  const absl::Status status = Decide(call, arrivals, verdict);
  if (request.has_save() && rescue_.stands_in()) rescue_.NoteOutcome(status);
  *verdict.mutable_status() = ToProto(status);
  record_.bytes = TotalSize(verdict.checkpoint().manifest());
  // After a failure the ranks may try again at once, and need the room.
  if (request.has_save() && !status.ok()) EmptyTrash(run_).IgnoreError();
  const absl::Status told = call.Finish(std::move(verdict));
  if (!request.has_save()) return;

  record_.status = status.ok() ? status : told;
  record_.total = absl::Now() - start;
  if (options_.on_save) options_.on_save(record_);
}

absl::Status CollectiveRunner::Decide(Collective& call, const std::vector<Arrival>& arrivals,
                                      v1::Verdict& verdict) {
  TP_RETURN_IF_ERROR(CheckSamePurpose(arrivals));
  const v1::Arrive& request = arrivals.front().request;
  if (request.has_save()) {
    TP_ASSIGN_OR_RETURN(*verdict.mutable_checkpoint(), Save(call, arrivals));
    *verdict.mutable_timings() = std::exchange(timings_, {});
  } else if (request.has_rescue()) {
    std::vector<const v1::Rescue*> requests;
    requests.reserve(arrivals.size());
    for (const Arrival& arrival : arrivals) requests.push_back(&arrival.request.rescue());
    TP_ASSIGN_OR_RETURN(const uint64_t chosen, rescue_.Decide(requests));
    verdict.set_chosen(chosen);
  } else if (request.has_agree()) {
    TP_ASSIGN_OR_RETURN(*verdict.mutable_flags(), JoinFlags(arrivals));
  } else if (request.resolve().allow_none()) {
    TP_ASSIGN_OR_RETURN(std::optional<Listed> latest, run_.Find(kLatest));
    if (latest) *verdict.mutable_checkpoint() = std::move(latest->summary);
  } else {
    TP_ASSIGN_OR_RETURN(*verdict.mutable_checkpoint(), Open(request.resolve().name()));
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Checkpoint> CollectiveRunner::Open(const std::string& name) {
  for (;;) {
    TP_ASSIGN_OR_RETURN(Listed found, run_.GetReadable(name));
    const std::string& id = found.summary.manifest().id();
    loading_ = run_.Hold(id, found.summary.name());
    // Another job may have pruned or replaced it before the lease was there.
    TP_ASSIGN_OR_RETURN(const std::optional<Listed> still, run_.Find(found.summary.name()));
    if (still && still->summary.manifest().id() == id) return std::move(found.summary);
  }
}

absl::StatusOr<v1::Checkpoint> CollectiveRunner::Save(Collective& call,
                                                      const std::vector<Arrival>& arrivals) {
  const absl::Cleanup count_out = [&] { --saves_; };
  if (++saves_ > options_.max_saves) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the limit of ", options_.max_saves, " saves at once has been reached"));
  }
  TP_RETURN_IF_ERROR(call.Enter(v1::SaveProgress::PHASE_PLANNING));
  TP_ASSIGN_OR_RETURN(v1::Save save, JoinSaveOptions(arrivals));
  if (rescue_.stands_in()) {
    TP_ASSIGN_OR_RETURN(std::optional<v1::Checkpoint> committed, rescue_.Name(save));
    if (committed) return *std::move(committed);
  }
  const absl::Time start = absl::Now();
  TP_RETURN_IF_ERROR(Plan(arrivals, save));
  record_.planning = absl::Now() - start;
  TP_RETURN_IF_ERROR(CheckSize());
  TP_ASSIGN_OR_RETURN(v1::Value values, MergeRankValues(arrivals));

  // The room of what was pruned last may be needed.
  cleaner_.AwaitIdle(CleanerWait(call));
  TP_ASSIGN_OR_RETURN(Streamed streamed, Stream(call, arrivals, save));
  TP_ASSIGN_OR_RETURN(Contents contents,
                      ContentsOf(call, save, streamed.written, std::move(values)));
  const absl::Time written = absl::Now();

  if (rescue_.stands_in())
    TP_RETURN_IF_ERROR(rescue_.Announce(save.name(), streamed.attempt->id()));
  TP_RETURN_IF_ERROR(call.Enter(v1::SaveProgress::PHASE_COMMITTING));
  TP_ASSIGN_OR_RETURN(v1::Checkpoint committed, streamed.attempt->Commit(std::move(contents)));
  call.NoteCommitted(committed);
  WarnOfNans(committed);
  CleanUp(call, save, std::move(streamed.attempt));
  timings_.set_waiting_us(absl::ToInt64Microseconds(record_.waiting));
  timings_.set_writing_us(absl::ToInt64Microseconds(written - start));
  timings_.set_committing_us(absl::ToInt64Microseconds(absl::Now() - written));
  timings_.set_writers(record_.writers);
  return committed;
}

absl::StatusOr<Contents> CollectiveRunner::ContentsOf(Collective& call, const v1::Save& save,
                                                      const std::vector<WrittenFile>& written,
                                                      v1::Value values) {
  const auto& [merge, files] = *plan_;
  TP_ASSIGN_OR_RETURN(const auto digests, call.AwaitReports());
  if (save.has_copy_of()) return Contents::OfCopy(save.copy_of(), files, written);
  TP_ASSIGN_OR_RETURN(const auto checksums, TensorChecksums(merge, files, written));
  TP_RETURN_IF_ERROR(merge.CompareCopies(digests, checksums));
  std::vector<std::string> differing;
  for (const MergedTensor* tensor : merge.Differing(digests))
    differing.push_back(Quote(JoinPath(tensor->part, tensor->names[0].name)));
  if (!differing.empty()) {
    run_.Warn("buffers",
              absl::StrCat("the buffers ", FormatList(differing),
                           " differ between ranks, and only the lowest rank's are saved; "
                           "declare how they are sharded, or accept that with may_differ"));
  }
  TP_ASSIGN_OR_RETURN(Contents contents,
                      Contents::Of(merge, files, written, options_.block_size, std::move(values)));
  v1::Manifest& manifest = contents.manifest;
  if (save.has_step()) manifest.set_step(save.step());
  *manifest.mutable_metrics() = save.metrics();
  manifest.set_world_size(record_.world_size);
  manifest.set_rescued(rescue_.stands_in());
  if (std::optional<v1::NanReport> nans = call.Nans()) *manifest.mutable_nan() = *std::move(nans);
  return contents;
}

void CollectiveRunner::WarnOfNans(const v1::Checkpoint& committed) const {
  std::vector<std::string> names;
  for (const v1::NanReport::Parameter& parameter : committed.manifest().nan().parameters())
    names.push_back(Quote(JoinPath(parameter.part(), parameter.name())));
  if (names.empty() || committed.manifest().has_copy()) return;
  run_.Warn(committed.manifest().id(),
            absl::StrCat("saved a NaN: checkpoint ", Quote(committed.name()), " has one in ",
                         FormatList(names), ". Retention keeps the newest checkpoint without one"));
}

void CollectiveRunner::CleanUp(Collective& call, const v1::Save& save,
                               std::unique_ptr<Attempt> attempt) {
  Cleaner::Task task{std::move(attempt), save.name(), save.retention(), call.timeout()};
  if (rescue_.stands_in()) {
    task.kind = Cleaner::Kind::kRescue;
  } else if (save.has_copy_of()) {
    task.kind = Cleaner::Kind::kMirrored;
  } else if (!HasRule(task.retention)) {
    task.retention = options_.retention;
  }
  cleaner_.Add(std::move(task));
  cleaner_.AwaitPruned(CleanerWait(call));
}

absl::Duration CollectiveRunner::CleanerWait(const Collective& call) const {
  return std::min(options_.prune_wait, call.timeout() / 4);
}

absl::Status CollectiveRunner::CheckSize() const {
  const auto too_large = [&](std::string_view what, int64_t bytes, int64_t windows) {
    return absl::ResourceExhaustedError(absl::StrCat(what, " would take ", FormatBytes(bytes),
                                                     ", more than the limit of ",
                                                     FormatBytes(windows * options_.window_size)));
  };
  const FilePlan& files = plan_->files;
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

absl::Status CollectiveRunner::Plan(const std::vector<Arrival>& arrivals, const v1::Save& save) {
  // A copy has no size of file, and its plan is never used again.
  const int64_t max_file_size = save.has_copy_of() ? 0 : save.max_file_size();
  if (plan_ != nullptr && max_file_size > 0 && max_file_size == planned_file_size_ &&
      std::ranges::equal(arrivals, planned_layouts_, {}, &Arrival::layout)) {
    return absl::OkStatus();
  }
  plan_.reset();
  write_plan_.reset();
  planned_layouts_.clear();
  planned_file_size_ = max_file_size;
  std::vector<std::string_view> layouts;
  for (const Arrival& arrival : arrivals) {
    planned_layouts_.push_back(arrival.layout);
    layouts.emplace_back(*arrival.layout);
  }
  TP_ASSIGN_OR_RETURN(MergePlan merge, MergePlan::Of(layouts));
  TP_ASSIGN_OR_RETURN(FilePlan files, save.has_copy_of() ? FilePlan::OfCopy(merge)
                                                         : FilePlan::Of(merge, max_file_size));
  plan_ = std::make_shared<SavePlan>(std::move(merge), std::move(files));
  return absl::OkStatus();
}

absl::StatusOr<v1::Value> CollectiveRunner::MergeRankValues(
    const std::vector<Arrival>& arrivals) const {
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

absl::StatusOr<WriterRegistry::Writers> CollectiveRunner::ChooseWriters(
    Collective& call, const std::vector<Arrival>& arrivals) {
  WriterRegistry::Writers writers;
  while ((writers = registry_.Present()).empty()) {
    TP_RETURN_IF_ERROR(call.Enter(v1::SaveProgress::PHASE_WAITING_FOR_WRITERS));
    absl::SleepFor(absl::Milliseconds(20));
  }
  if (one_writer_only_) writers.resize(1);
  std::vector<std::string> hosts;
  for (const auto& writer : writers) hosts.push_back(writer->host);
  const WindowSizes sizes = WindowSizesFor(options_, run_.storage(), writers);
  if (write_plan_ == nullptr || hosts != write_plan_hosts_ || sizes != write_plan_->sizes()) {
    const absl::Time start = absl::Now();
    std::vector<std::string> rank_hosts;
    rank_hosts.reserve(arrivals.size());
    for (const Arrival& arrival : arrivals) rank_hosts.push_back(arrival.host);
    write_plan_ = std::make_unique<WritePlan>(plan_, sizes, Hosts(hosts, rank_hosts));
    write_plan_hosts_ = std::move(hosts);
    record_.planning += absl::Now() - start;
  }
  WriterRegistry::Writers chosen;
  for (const WritePlan::Share& share : write_plan_->shares())
    chosen.push_back(writers[share.writer]);
  record_.writers = static_cast<int>(chosen.size());
  return chosen;
}

absl::StatusOr<CollectiveRunner::Streamed> CollectiveRunner::Stream(
    Collective& call, const std::vector<Arrival>& arrivals, const v1::Save& save) {
  for (int tries = 1;; ++tries) {
    TP_ASSIGN_OR_RETURN(const WriterRegistry::Writers writers, ChooseWriters(call, arrivals));
    TP_ASSIGN_OR_RETURN(auto attempt,
                        Attempt::Begin(run_, save.name(), save.overwrite(), plan_->files));
    TP_RETURN_IF_ERROR(call.Enter(v1::SaveProgress::PHASE_WAITING_FOR_MEMORY));
    const auto scheduler = std::make_shared<WriteScheduler>(options_, registry_, writers,
                                                            *write_plan_, call.timeout());
    scheduler->LogRetriesTo([run = run_](const std::string& message) { run.Log(message); });
    call.Watch(attempt->id(), scheduler, plan_->files.bytes);
    absl::StatusOr<std::vector<WrittenFile>> written = scheduler->Run(
        *attempt, id_, [&] { Assign(call, attempt->id(), writers, record_.world_size); },
        [&] { call.VoidAttempt(); });
    if (!written.ok()) {
      if (!scheduler->lost_a_writer() || tries == kMostAttempts) return written.status();
      const std::string_view loss = written.status().message();
      const std::string message =
          absl::StrCat(loss, "; saving ", Quote(save.name()), " again without it");
      run_.Log(message);
      run_.Warn(loss, message);
      continue;
    }
    Streamed streamed{std::move(attempt), *std::move(written)};
    const absl::Status kept = ReadBack(writers, streamed);
    if (kept.ok()) return streamed;
    if (!absl::IsDataLoss(kept) || writers.size() == 1) return kept;
    one_writer_only_ = true;
    run_.Warn("one writer", absl::StrCat(kept.message(), "; saving ", Quote(save.name()),
                                         " again, and from now on, with one writer"));
  }
}

absl::Status CollectiveRunner::ReadBack(const WriterRegistry::Writers& writers,
                                        const Streamed& streamed) const {
  const bool only_own = writers.size() == 1 && writers.front()->address.empty();
  // An object store has checked each part.
  if (only_own || !run_.storage().traits().is_file_system) return absl::OkStatus();
  return ReadBackShares(run_.storage(), *write_plan_, streamed.attempt->files(), streamed.written,
                        options_.block_size);
}

void CollectiveRunner::Assign(Collective& call, const std::string& attempt,
                              const WriterRegistry::Writers& writers, int world_size) const {
  if (!call.Enter(v1::SaveProgress::PHASE_STREAMING).ok()) return;
  for (int rank = 0; rank < world_size; ++rank) {
    v1::Assignment assignment;
    assignment.set_attempt(attempt);
    for (const int share : write_plan_->SharesOf(rank))
      assignment.add_writers(writers[share]->address);
    const std::vector<int32_t>& witness = plan_->merge.CopiesToDigest(rank);
    assignment.mutable_witness()->Assign(witness.begin(), witness.end());
    call.Assign(rank, std::move(assignment));
  }
}

}  // namespace tiepoint
