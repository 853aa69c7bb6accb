#include "server/saves/rescue_stages.h"

#include <map>
#include <string>

#include "base/status_macros.h"
#include "base/status_proto.h"
#include "google/protobuf/util/time_util.h"
#include "server/saves/rescue_save.h"
#include "snapshot/rescue_rule.h"
#include "store/catalogue/commit.h"
#include "store/catalogue/trainer_lease.h"

namespace tiepoint {
namespace {

using Requests = std::vector<const v1::Rescue*>;

void ListKeepers(const Requests& requests, v1::Verdict& verdict) {
  std::map<std::string, v1::Keeper*> by_token;
  for (int rank = 0; rank < std::ssize(requests); ++rank) {
    v1::Keeper*& keeper = by_token[requests[rank]->keeper().token()];
    if (keeper == nullptr) *(keeper = verdict.add_keepers()) = requests[rank]->keeper();
    keeper->add_ranks(rank);
  }
}

// From another host, it would have to wait out the silence of the job that has ended. The record
// must say first that the job has, or the next would not wait for the rescue.
void LetNextTrainerIn(const Catalogue& run, const v1::Save& save) {
  TrainerLease::Release(run, save.term()).IgnoreError();
}

absl::Status Choose(const Catalogue& run, const Requests& requests, v1::Verdict& verdict) {
  std::map<std::string, std::string> names;
  for (const v1::Rescue* request : requests)
    names[request->saves().reported_attempt()] = request->saves().reported_name();
  names.erase("");
  // The job's own coordinator may be committing a save at this moment.
  std::map<std::string, bool> committed;
  for (const auto& [attempt, name] : names) {
    TP_ASSIGN_OR_RETURN(const auto checkpoint, Recall(run, name, attempt));
    if (checkpoint) committed[attempt] = checkpoint->diverged().empty();
  }
  for (const uint64_t chosen : ChooseSnapshots(requests, committed)) verdict.add_chosen(chosen);
  return absl::OkStatus();
}

absl::Status Publish(const Catalogue& run, const RescueRecord& record, v1::Offer offer,
                     const v1::Save& save) {
  v1::Checkpoint& checkpoint = *offer.mutable_checkpoint();
  v1::Manifest& manifest = *checkpoint.mutable_manifest();
  TP_RETURN_IF_ERROR(CompleteManifest(run, save, MarksOfRescue(save), manifest));
  if (!manifest.divergence().tensors().empty()) return absl::OkStatus();
  *manifest.mutable_time() = google::protobuf::util::TimeUtil::GetCurrentTime();
  TP_ASSIGN_OR_RETURN(*checkpoint.mutable_name(), NameForRescue(run, save.name()));
  checkpoint.set_stored_name(checkpoint.name());
  checkpoint.set_path(run.storage().Locate(run.Path(checkpoint.name())));
  return record.WriteOffer(offer.SerializeAsString());
}

absl::Status TakeOver(const RescueRecord& record, const v1::Rescue& request, v1::Verdict& verdict) {
  TP_ASSIGN_OR_RETURN(const bool committed, record.TakeOver());
  committed ? record.End(absl::OkStatus()) : verdict.add_chosen(request.round());
  return absl::OkStatus();
}

}  // namespace

absl::Status TakeRescueStage(const Catalogue& run, const RescueRecord& record,
                             const Requests& requests, const v1::Save& save, v1::Verdict& verdict) {
  const v1::Rescue& first = *requests.front();
  switch (first.stage()) {
    case v1::Rescue::STAGE_OPEN:
      ListKeepers(requests, verdict);
      return record.Open();
    case v1::Rescue::STAGE_CHOOSE:
      TP_RETURN_IF_ERROR(record.Begin());
      LetNextTrainerIn(run, save);
      return Choose(run, requests, verdict);
    case v1::Rescue::STAGE_OFFER:
      // Without an offer, the next job only has to wait.
      if (first.has_offer()) Publish(run, record, first.offer(), save).IgnoreError();
      verdict.set_flags(first.has_offer() ? "1" : "");
      return absl::OkStatus();
    case v1::Rescue::STAGE_TAKE_OVER:
      TP_RETURN_IF_ERROR(TakeOver(record, first, verdict));
      LetNextTrainerIn(run, save);
      return absl::OkStatus();
    case v1::Rescue::STAGE_CLOSE:
      record.End(FromProto(first.outcome()));
      return absl::OkStatus();
    default:
      return absl::InvalidArgumentError("a rescue has no such stage");
  }
}

}  // namespace tiepoint
