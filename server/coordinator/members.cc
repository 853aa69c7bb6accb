#include "server/coordinator/members.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/posix.h"
#include "base/random_id.h"
#include "rpc/protocol.h"
#include "shard/limits.h"

namespace tiepoint {
namespace {

// A job that all have left waits for latecomers, to tell them why. Under an id that a restart may
// use again it waits only briefly, and only if there is something to tell.
constexpr absl::Duration kLingerIfUnique = absl::Minutes(10);
constexpr absl::Duration kLingerAfterFailure = absl::Seconds(3);

}  // namespace

Members::Members(const ServerOptions& options, const v1::Join& first)
    : options_(options),
      world_size_(first.world_size()),
      id_is_unique_(first.id_is_unique()),
      key_(first.has_resume() ? first.resume().job() : RandomId()),
      incarnation_(RandomId()),
      writer_hosts_({HostId()}),
      expected_joins_(world_size_),
      linger_(id_is_unique_ ? kLingerIfUnique : absl::ZeroDuration()) {}

std::optional<absl::Status> Members::Admit(const v1::Join& join,
                                           const std::shared_ptr<SessionOutbox>& outbox) {
  const std::optional<absl::Status> admitted =
      join.has_resume() ? AdmitAgain(join) : AdmitNew(join);
  if (!admitted || !admitted->ok()) return admitted;
  Member& member = members_[join.rank()];
  if (member.outbox == nullptr) ++connected_;
  if (const auto old = std::exchange(member.outbox, outbox)) {
    old->Close(absl::UnavailableError("the rank has joined again"));
  }
  member.host = join.host();
  TakeUpload(member, /*has_boxes=*/false);
  away_.erase(join.rank());
  dead_.erase(join.rank());

  v1::AttendResponse response;
  response.mutable_joined()->set_job(key_);
  response.mutable_joined()->set_incarnation(incarnation_);
  response.mutable_joined()->set_start_writer(WantsWriter(join));
  response.mutable_joined()->set_protocol(kProtocol);
  outbox->Send(std::move(response));
  return absl::OkStatus();
}

std::optional<absl::Status> Members::AdmitNew(const v1::Join& join) {
  const auto earlier = members_.find(join.rank());
  const bool is_twin = earlier != members_.end() && earlier->second.outbox != nullptr;
  // A rank that comes anew after it has gone is of the next launch.
  if (earlier != members_.end() && !is_twin) sealed_ = true;
  if (sealed_) return std::nullopt;

  expected_joins_ = std::max(expected_joins_, join.world_size());
  sealed_ = ++joins_ >= expected_joins_;
  if (is_twin) {
    broken_.Update(
        absl::InvalidArgumentError(absl::StrCat("rank ", join.rank(),
                                                " was given twice in one job; give each process "
                                                "its own rank, and each launch its own job id")));
  } else if (join.world_size() != world_size_) {
    broken_.Update(absl::InvalidArgumentError(absl::StrCat(
        "the ranks disagree on the world size: rank ", join.rank(), " says ", join.world_size(),
        " and rank ", members_.begin()->first, " says ", world_size_)));
  }
  members_.try_emplace(join.rank());
  if (!broken_.ok()) LingerAfterFailure();
  return broken_;
}

std::optional<absl::Status> Members::AdmitAgain(const v1::Join& join) {
  const bool is_ours = join.resume().job() == key_ ||
                       (id_is_unique_ && join.id_is_unique() && !options_.root_is_run);
  if (!is_ours || deserted() || join.world_size() != world_size_) return std::nullopt;
  if (members_.try_emplace(join.rank()).second) {
    // This coordinator is a successor, and a newcomer with the same id is more likely of the next
    // launch.
    if (++joins_ >= expected_joins_ || !id_is_unique_) sealed_ = true;
  }
  return absl::OkStatus();
}

bool Members::WantsWriter(const v1::Join& join) {
  return options_.root_is_run && !join.has_resume() && writer_hosts_.insert(join.host()).second;
}

Members::Member* Members::Find(int rank, const SessionOutbox* stream) {
  Member& member = members_.at(rank);
  return member.outbox.get() == stream ? &member : nullptr;
}

absl::Status Members::Append(Member& member, const v1::Upload& upload) {
  const auto too_long = [](std::string_view what, int64_t limit) {
    return absl::ResourceExhaustedError(
        absl::StrCat(what, " longer than the limit of ", limit, " bytes"));
  };
  const auto size_of = [](const v1::Upload& some) {
    return std::ssize(some.boxes()) + std::ssize(some.values()) + std::ssize(some.outline());
  };
  const int64_t more = size_of(upload);
  if (size_of(member.upload) + more > kMaxDeclarationBytes) {
    return too_long("the declaration is", kMaxDeclarationBytes);
  }
  if (declared_bytes_ + more > kMaxJobDeclarationBytes) {
    return too_long("the declarations of all ranks are", kMaxJobDeclarationBytes);
  }
  member.upload.mutable_boxes()->append(upload.boxes());
  member.upload.mutable_outline()->append(upload.outline());
  member.upload.mutable_values()->append(upload.values());
  member.declared_bytes += more;
  declared_bytes_ += more;
  return absl::OkStatus();
}

v1::Upload Members::TakeUpload(Member& member, bool has_boxes) {
  v1::Upload upload = std::exchange(member.upload, {});
  if (has_boxes) member.boxes = std::make_shared<std::string>(std::move(*upload.mutable_boxes()));
  const int64_t kept = member.boxes == nullptr ? 0 : std::ssize(*member.boxes);
  declared_bytes_ += kept - std::exchange(member.declared_bytes, kept);
  return upload;
}

void Members::Leave(int rank) {
  members_.at(rank).outbox->Close(absl::OkStatus());
  Depart(rank);
}

void Members::Disconnect(int rank) {
  away_[rank] = absl::ZeroDuration();
  Depart(rank);
}

void Members::Depart(int rank) {
  declared_bytes_ -= std::exchange(members_.at(rank), {}).declared_bytes;
  if (--connected_ == 0 && linger_ <= absl::ZeroDuration()) sealed_ = true;
}

void Members::SendToAll(const v1::AttendResponse& response) const {
  for (const auto& [rank, member] : members_) {
    if (member.outbox != nullptr) member.outbox->Send(response);
  }
}

void Members::CloseAll(const absl::Status& cause) {
  for (const auto& [rank, member] : members_) {
    if (member.outbox != nullptr) member.outbox->Close(cause);
  }
}

bool Members::Tick(absl::Duration elapsed) {
  if (connected_ == 0) {
    linger_ -= elapsed;
    if (linger_ <= absl::ZeroDuration()) sealed_ = true;
  }
  const size_t dead_before = dead_.size();
  for (auto& [rank, away] : away_) {
    away += elapsed;
    if (away > options_.rank_grace) dead_.insert(rank);
  }
  std::erase_if(away_, [&](const auto& entry) { return dead_.contains(entry.first); });
  return dead_.size() > dead_before;
}

void Members::LingerAfterFailure() { linger_ = std::max(linger_, kLingerAfterFailure); }

absl::Status Members::Fault() const {
  if (!broken_.ok() || dead_.empty()) return broken_;
  return absl::AbortedError(
      absl::StrCat("rank ", *dead_.begin(),
                   " has died or lost its connection, and this job cannot go on without it"));
}

}  // namespace tiepoint
