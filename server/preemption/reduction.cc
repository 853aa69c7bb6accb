#include "server/preemption/reduction.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_proto.h"

namespace tiepoint {

void Reduction::Attach(int rank, const std::shared_ptr<RankOutbox>& outbox,
                       const v1::Reduced& heard) {
  if (heard.round() > last_.round()) Decide(heard);
  if (const auto old = std::exchange(ranks_[rank], outbox))
    old->Close(absl::UnavailableError("the rank has attached again"));
  Tell(*outbox);
}

void Reduction::Detach(int rank, const RankOutbox* outbox) {
  const auto found = ranks_.find(rank);
  if (found != ranks_.end() && found->second.get() == outbox) ranks_.erase(found);
}

void Reduction::Tell(RankOutbox& outbox) const {
  v1::ReduceResponse response;
  *response.mutable_reduced() = last_;
  if (last_.round() > 0) outbox.Send(response);
  response.set_asked(last_.round() + 1);
  if (is_urgent_) outbox.Send(response);
}

void Reduction::Add(int rank, const v1::Contribution& contribution) {
  if (contribution.round() <= last_.round()) return;
  if (contribution.round() > last_.round() + 1) {
    v1::Reduced skipped;
    skipped.set_round(contribution.round() - 1);
    *skipped.mutable_status() =
        ToProto(absl::CancelledError(absl::StrCat("rank ", rank, " has gone on without it")));
    Decide(std::move(skipped));
  }
  contributions_.emplace(rank, contribution);
  if (std::ssize(contributions_) < world_size_) {
    if (!contribution.urgent() || std::exchange(is_urgent_, true)) return;
    for (const auto& [other, outbox] : ranks_) Tell(*outbox);
    return;
  }
  v1::Reduced reduced;
  reduced.set_round(contribution.round());
  reduced.set_lowest(contribution.value());
  for (const auto& [other, one] : contributions_) {
    reduced.set_lowest(std::min(reduced.lowest(), one.value()));
    reduced.set_highest(std::max(reduced.highest(), one.value()));
    reduced.set_flags(reduced.flags() | one.flags());
  }
  Decide(std::move(reduced));
}

void Reduction::GiveUp(const absl::Status& cause) {
  if (contributions_.empty()) return;
  v1::Reduced reduced;
  reduced.set_round(last_.round() + 1);
  *reduced.mutable_status() = ToProto(cause);
  Decide(std::move(reduced));
}

void Reduction::Decide(v1::Reduced reduced) {
  last_ = std::move(reduced);
  contributions_.clear();
  is_urgent_ = false;
  for (const auto& [rank, outbox] : ranks_) Tell(*outbox);
}

void Reduction::CloseAll(const absl::Status& cause) {
  for (const auto& [rank, outbox] : std::exchange(ranks_, {})) outbox->Close(cause);
}

}  // namespace tiepoint
