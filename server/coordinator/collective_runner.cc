#include "server/coordinator/collective_runner.h"

#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "server/coordinator/agreement.h"
#include "server/saves/average_save.h"
#include "server/saves/copy_save.h"
#include "server/saves/rescue_save.h"
#include "server/saves/rescue_stages.h"
#include "server/saves/state_save.h"
#include "store/catalogue/holds.h"
#include "store/format/manifest.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

// Whether the call is still undecided. It also holds off the call's deadline, for a wait that has a
// limit of its own.
bool IsWanted(Collective& call) {
  call.NoteProgress();
  return !call.decided();
}

}  // namespace

void CollectiveRunner::NoteAllConnected(const std::string& job, bool all_connected) {
  rescues_.NoteAllConnected(job, all_connected);
  if (!all_connected) return;
  line_.TryHold();
  if (has_keepers_ && settles_) earlier_.Look(rescues_.Record().id());
}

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
  SaveRecord record{run_.Path(""), request.save().name(), static_cast<int>(arrivals.size())};
  record.waiting = start - call.start();

  v1::Verdict verdict;
  const absl::Status status = Decide(call, arrivals, record, verdict);
  *verdict.mutable_status() = ToProto(status);
  *verdict.mutable_holding() = line_.holding();
  record.bytes = TotalSize(verdict.checkpoint().manifest());
  // After a failure the ranks may try again at once, and need the room.
  if (request.has_save() && !status.ok()) EmptyTrash(run_).IgnoreError();
  const absl::Status told = call.Finish(std::move(verdict), HostMessagesOf(arrivals));

  if (!request.has_save()) return;
  record.status = status.ok() ? status : told;
  record.total = absl::Now() - start;
  if (options_.on_save) options_.on_save(record);
}

absl::StatusOr<std::optional<v1::Offer>> CollectiveRunner::AwaitTurn(Collective& call,
                                                                     const v1::Arrive& request) {
  const bool depends =
      request.has_resolve() || request.train() ||
      (request.has_save() && !request.save().has_copy_of() && !request.save().has_average());
  if (!depends) return std::nullopt;
  const auto is_wanted = [&] { return IsWanted(call); };
  const absl::Status held = line_.Hold(call.timeout(), is_wanted);
  // A job can still load from a disk that it may not write to. On a full one, its save makes room.
  const bool goes_on = request.has_resolve() ? KindOf(held) == ErrorKind::kStorage
                                             : request.train() && IsOutOfRoom(held);
  if (!goes_on) TP_RETURN_IF_ERROR(held);
  if (request.train() || !settles_) return std::nullopt;
  // Only a job that resumes or trains has a reason to fence a rescue that takes too long.
  const bool fences = request.has_resolve() || line_.holding().trains();
  const absl::Time end = absl::Now() + call.timeout();
  return earlier_.Settle(rescues_.Record().id(),
                         {.timeout = fences ? call.timeout() : absl::InfiniteDuration(),
                          .is_wanted = [&] { return is_wanted() && (fences || absl::Now() < end); },
                          .wanted = request.resolve().in_memory() ? &request.resolve() : nullptr});
}

absl::Status CollectiveRunner::Decide(Collective& call, const std::vector<Arrival>& arrivals,
                                      SaveRecord& record, v1::Verdict& verdict) {
  TP_RETURN_IF_ERROR(CheckSamePurpose(arrivals));
  const v1::Arrive& request = arrivals.front().request;
  if (request.has_train()) TP_RETURN_IF_ERROR(line_.SetTraining(request.train()));
  absl::StatusOr<std::optional<v1::Offer>> turn = AwaitTurn(call, request);
  if (request.has_save() || request.has_check()) {
    TP_ASSIGN_OR_RETURN(const auto policy, PolicyFor(arrivals));
    if (IsOutOfRoom(turn.status()) && policy->MakeRoom() && EmptyTrash(run_).ok())
      turn = AwaitTurn(call, request);
    TP_RETURN_IF_ERROR(turn.status());
    return request.has_save() ? saves_.Run(call, arrivals, policy, record, verdict)
                              : saves_.Plan(call, arrivals, *policy).status();
  }
  TP_RETURN_IF_ERROR(turn.status());
  if (const std::optional<v1::Offer>& offer = *turn) {
    *verdict.mutable_checkpoint() = offer->checkpoint();
    *verdict.mutable_offered_by() = offer->keeper();
  } else if (request.has_resolve()) {
    return Resolve(request.resolve(), verdict);
  } else if (request.has_agree()) {
    TP_ASSIGN_OR_RETURN(*verdict.mutable_flags(), JoinFlags(arrivals));
    verdict.set_message(request.agree().message());
    return JoinGathered(arrivals, verdict);
  } else if (request.has_roll_back()) {
    TP_ASSIGN_OR_RETURN(*verdict.mutable_checkpoint(),
                        line_.RollBack(request.roll_back(), [&] { return IsWanted(call); }));
  } else if (request.has_rescue()) {
    return TakeRescueStage(arrivals, verdict);
  }
  return absl::OkStatus();
}

absl::Status CollectiveRunner::TakeRescueStage(const std::vector<Arrival>& arrivals,
                                               v1::Verdict& verdict) const {
  if (!stands_in_)
    return absl::PermissionDeniedError("only stand-ins that may save can rescue a job");
  std::vector<const v1::Rescue*> requests;
  requests.reserve(arrivals.size());
  for (const Arrival& arrival : arrivals) requests.push_back(&arrival.request.rescue());
  TP_ASSIGN_OR_RETURN(const v1::Save save, JoinSaveOptions(arrivals));
  return tiepoint::TakeRescueStage(run_, rescues_.Record(requests.front()->round()), requests, save,
                                   verdict);
}

absl::StatusOr<std::shared_ptr<SavePolicy>> CollectiveRunner::PolicyFor(
    const std::vector<Arrival>& arrivals) {
  TP_ASSIGN_OR_RETURN(v1::Save save, JoinSaveOptions(arrivals));
  if (save.has_copy_of()) return std::make_shared<CopySave>(run_, std::move(save));
  if (save.has_average()) return std::make_shared<AverageSave>(std::move(save));
  if (stands_in_)
    return std::make_shared<RescueSave>(run_, std::move(save), options_.retention,
                                        rescues_.Record());
  return std::make_shared<JobSave>(run_, std::move(save), options_.retention, line_);
}

absl::Status CollectiveRunner::Resolve(const v1::Resolve& request, v1::Verdict& verdict) {
  if (request.allow_none()) {
    TP_ASSIGN_OR_RETURN(std::optional<Listed> latest,
                        run_.Find(request.checkpoint(), request.with_state()));
    if (latest) *verdict.mutable_checkpoint() = std::move(latest->summary);
    return absl::OkStatus();
  }
  for (;;) {
    TP_ASSIGN_OR_RETURN(Listed found, run_.GetReadable(request.checkpoint(), request.with_state()));
    loading_ = Hold(run_, found);
    // Another job may have pruned or replaced it before the lease was there.
    TP_ASSIGN_OR_RETURN(const std::optional<Listed> still,
                        run_.FindStored(found.summary.stored_name()));
    if (!still || still->manifest().id() != found.manifest().id()) continue;
    *verdict.mutable_checkpoint() = std::move(found.summary);
    return absl::OkStatus();
  }
}

}  // namespace tiepoint
