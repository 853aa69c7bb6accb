#include "keeper/rescue_round.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "snapshot/rescue_rule.h"
#include "store/names.h"

namespace tiepoint {
namespace {

class RoundPart {
 public:
  RoundPart(RescueSite site, StandInSession& session, const v1::Round& round,
            std::optional<int> lost_host)
      : site_(site),
        session_(session),
        round_(round),
        lost_host_(lost_host),
        rank_(session.session().rank()),
        memory_(site.holdings.MemoryOf(rank_)) {}

  void Run() {
    const absl::Status outcome = Rescue();
    // Free the memory before closing the rescue, which tells the next job that it may have it.
    if (outcome.ok()) site_.parity.FreeAll();
    if (outcome.ok() && memory_ != nullptr) memory_->FreeAllBut({});
    v1::Rescue close;
    *close.mutable_outcome() = ToProto(outcome);
    const bool is_closed = Call(v1::Rescue::STAGE_CLOSE, std::move(close)).ok();
    site_.regroup.NoteOutcome(round_.number(), outcome, is_closed);
  }

 private:
  bool IsOver() const { return site_.regroup.IsOver(round_.number()); }

  // For work that the other stand-ins are waiting for.
  absl::Status Poll() {
    session_.session().NoteProgress();
    return IsOver() ? absl::CancelledError("the round is over") : absl::OkStatus();
  }

  absl::StatusOr<v1::Verdict> Call(v1::Rescue::Stage stage, v1::Rescue rescue) {
    return session_.Call(stage, std::move(rescue), [&] { return IsOver(); });
  }

  v1::Rescue Inventory() const {
    // A lost rank's notes went with it, so those of this host's first rank take their place. Notes
    // differ only where ranks were at different calls.
    const std::shared_ptr<SnapshotMemory> memory =
        site_.holdings.MemoryOf(lost_host_ ? site_.peers.at(site_.peers.self()).ranks(0) : rank_);
    v1::Rescue rescue;
    for (const uint64_t number : memory->TakeBuffers()) {
      const bool is_whole =
          round_.number() == 0 || std::ranges::count(round_.snapshots(), number) > 0;
      if (number > 0 && is_whole) rescue.add_snapshots(number);
    }
    *rescue.mutable_saves() = memory->Saves();
    if (rank_ == 0) rescue.mutable_save()->set_term(site_.holdings.Term());
    return rescue;
  }

  absl::Status Rescue() {
    TP_ASSIGN_OR_RETURN(const v1::Verdict verdict, Call(v1::Rescue::STAGE_CHOOSE, Inventory()));
    absl::Status outcome;
    for (const uint64_t chosen : verdict.chosen()) {
      const absl::Status saved = OfferAndSave(chosen);
      outcome.Update(saved);
      if (!CouldNeverBeSaved(saved)) break;
    }
    return outcome;
  }

  absl::StatusOr<SnapshotImage> ImageOf(uint64_t snapshot) {
    if (!lost_host_) return memory_->Read(snapshot);
    TP_ASSIGN_OR_RETURN(const auto stripe, site_.parity.StripeOf(snapshot));
    TP_ASSIGN_OR_RETURN(SnapshotImage image,
                        stripe->RebuildRank(*lost_host_, rank_, [&] { return Poll(); }));
    site_.holdings.AddRebuilt(snapshot, rank_, image);
    return image;
  }

  absl::Status OfferAndSave(uint64_t snapshot) {
    const absl::StatusOr<SnapshotImage> image = ImageOf(snapshot);
    absl::StatusOr<PreparedSave> save = image.ok() ? image->ToSave() : image.status();
    if (!save.ok()) {
      session_.session().Abandon(save.status());
      return save.status();
    }
    save->request.set_snapshot_id(FingerprintOf(absl::StrCat(site_.job, " ", snapshot)));
    TP_RETURN_IF_ERROR(Offer(snapshot, save->request));
    TP_ASSIGN_OR_RETURN(const Info info,
                        save->Run(session_.session(), {.interrupted = [&] { return IsOver(); }}));
    LOG_IF(INFO, rank_ == 0) << "rescued " << Quote(info.path);
    return absl::OkStatus();
  }

  absl::Status Offer(uint64_t snapshot, const v1::Save& save) {
    const WaitOptions wait{session_.limit(), [&] { return IsOver(); }};
    if (round_.number() > 0)
      TP_RETURN_IF_ERROR(session_.session().Call(AgreeOn("rebuild", false), wait).status());
    v1::Rescue rescue;
    *rescue.mutable_save() = save;
    if (rank_ == 0 && site_.all_reach) {
      auto offer = site_.offers.Make(snapshot, save, site_.peers.AllBut(round_.lost_hosts()),
                                     session_.limit(), [&] { return Poll(); });
      LOG_IF(INFO, !offer.ok()) << "the next job will have to wait: " << offer.status().message();
      if (offer.ok()) *rescue.mutable_offer() = *std::move(offer);
    }
    TP_ASSIGN_OR_RETURN(const v1::Verdict verdict,
                        Call(v1::Rescue::STAGE_OFFER, std::move(rescue)));
    // An offered snapshot is known to be fit, so the other buffer can be freed. That buffer is
    // still needed if the offered snapshot has no parity, in case a host is lost.
    std::vector<uint64_t> needed;
    if (site_.parity.last_protected() != snapshot) needed = site_.parity.WithParity();
    needed.push_back(snapshot);
    if (!verdict.flags().empty() && memory_ != nullptr) memory_->FreeAllBut(needed);
    return absl::OkStatus();
  }

  const RescueSite site_;
  StandInSession& session_;
  const v1::Round& round_;
  const std::optional<int> lost_host_;
  const int rank_;
  const std::shared_ptr<SnapshotMemory> memory_;  // null for a lost rank
};

}  // namespace

void TakePartInRound(RescueSite site, StandInSession& session, const v1::Round& round,
                     std::optional<int> lost_host) {
  RoundPart(site, session, round, lost_host).Run();
}

}  // namespace tiepoint
