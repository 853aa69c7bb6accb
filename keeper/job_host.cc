#include "keeper/job_host.h"

#include <array>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "keeper/parity/group.h"
#include "keeper/stand_in_session.h"

namespace tiepoint {

JobHost::JobHost(v1::KeeperMessage::Hello hello, std::string host)
    : hello_(std::move(hello)),
      host_(std::move(host)),
      offers_(server_, peers_, holdings_),
      parity_(server_, peers_, holdings_, [this] { NoteProtected(); }),
      regroup_(server_, peers_, holdings_, parity_, std::bind_front(&JobHost::BeginRound, this)) {}

absl::StatusOr<std::shared_ptr<JobHost>> JobHost::Start(const v1::KeeperMessage::Hello& hello,
                                                        const std::string& host) {
  const std::shared_ptr<JobHost> started(new JobHost(hello, host));
  TP_RETURN_IF_ERROR(started->server_.Start(
      host,
      std::array<grpc::Service*, 3>{&started->offers_, &started->parity_, &started->regroup_}));
  return started;
}

JobHost::~JobHost() {
  // Stop these first, so that no thread waits for another keeper, and no keeper starts one here.
  peers_.Stop();
  server_.Stop();
  regroup_.Stop();
}

absl::Status JobHost::Meet(const v1::Verdict& opened) {
  std::call_once(met_, [&] {
    peers_.Meet({opened.keepers().begin(), opened.keepers().end()}, keeper().token());
    reach_ = regroup_.CheckReach();
  });
  return reach_;
}

v1::KeeperMessage::Protection JobHost::BeginProtecting(bool all_reach) {
  all_reach_ = all_reach;
  v1::KeeperMessage::Protection protection;
  if (peers_.count() < 2) {
    *protection.mutable_refusal() = ToProto(absl::FailedPreconditionError(absl::StrCat(
        "parity needs at least 2 hosts, and this job of ", hello_.world_size(),
        hello_.world_size() == 1 ? " rank" : " ranks", " has 1; use a plain rescue there")));
    return protection;
  }
  if (!all_reach) {
    *protection.mutable_refusal() = ToProto(absl::FailedPreconditionError(
        absl::StrCat("parity needs the keepers of all ", peers_.count(),
                     " hosts to reach each other without TLS, on any port, and they do not",
                     reach_.ok() ? "" : ": ", reach_.message())));
    return protection;
  }
  protection.set_is_on(true);
  if (hello_.with_parity()) {
    protection.set_parity_per_byte(static_cast<double>(SnapshotMemory::kBuffers) *
                                   peers_.at(peers_.self()).ranks_size() /
                                   Group::Of(peers_.self(), peers_.count()).chunks());
  }
  const absl::MutexLock lock(mutex_);
  if (peers_.self() == 0 && protector_ == nullptr)
    protector_ = std::make_unique<Protector>(peers_, hello_.with_parity());
  return protection;
}

void JobHost::NoteWhole(uint64_t snapshot) {
  const absl::MutexLock lock(mutex_);
  if (protector_ != nullptr) protector_->NoteWhole(snapshot);
}

void JobHost::NoteProtected() {
  std::call_once(protected_, [&] {
    if (peers_.self() < RegroupService::kLeaders) {
      auto authority = StandBy(hello_, host_);
      LOG_IF(WARNING, !authority.ok()) << "cannot stand by: " << authority.status().message();
      authority_ = std::move(authority).value_or(nullptr);
    }
    regroup_.StartWatching(authority_.get());
  });
}

void JobHost::BeginRound(const v1::Round& round) {
  const absl::MutexLock lock(mutex_);
  if (protector_ != nullptr) protector_->Stop();
  const auto start = [&](int rank,
                         std::optional<int> lost_host) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    later_stand_ins_.emplace_back([this, round, rank, lost_host] {
      if (const absl::Status joined = JoinRound(round, rank, lost_host); !joined.ok())
        regroup_.NoteOutcome(round.number(), joined, /*is_final=*/false);
    });
  };
  const int self = peers_.self();
  const v1::Keeper own = peers_.at(self);
  for (const int rank : own.ranks()) start(rank, std::nullopt);
  const Group group = Group::Of(self, peers_.count());
  for (const int host : round.lost_hosts()) {
    const v1::Keeper lost = group.Has(host) ? peers_.at(host) : v1::Keeper();
    for (int index = 0; index < lost.ranks_size(); ++index) {
      // The host that has the parity of most of the rank's bytes, if the ranks are of one size.
      const int chunk = ((2 * index) + 1) * group.chunks() / (2 * lost.ranks_size());
      if (group.HolderOf(chunk, host) == self) start(lost.ranks(index), host);
    }
  }
}

absl::Status JobHost::JoinRound(const v1::Round& round, int rank, std::optional<int> lost_host) {
  TP_ASSIGN_OR_RETURN(JobOptions options, OptionsOf(hello_));
  options.rank = rank;
  TP_ASSIGN_OR_RETURN(Bootstrap bootstrap,
                      Bootstrap::Accept(hello_.target(), options, round.invitation()));
  bootstrap.join.set_rescue_round(round.number());
  TP_ASSIGN_OR_RETURN(const auto session,
                      StandInSession::Join(std::move(bootstrap), options, hello_.job()));
  TakePartInRound(site(), *session, round, lost_host);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<JobHost>> JobHosts::Of(const v1::KeeperMessage::Hello& hello,
                                                      const std::string& host) {
  const absl::MutexLock lock(mutex_);
  std::erase_if(by_job_, [](const auto& entry) { return entry.second.expired(); });
  if (std::shared_ptr<JobHost> known = by_job_[hello.job()].lock()) return known;
  TP_ASSIGN_OR_RETURN(std::shared_ptr<JobHost> started, JobHost::Start(hello, host));
  by_job_[hello.job()] = started;
  return started;
}

}  // namespace tiepoint
