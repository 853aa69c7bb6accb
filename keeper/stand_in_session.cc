#include "keeper/stand_in_session.h"

#include <utility>

#include "absl/time/clock.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/status_proto.h"

namespace tiepoint {
namespace {

class StandingBy final : public Authority {
 public:
  explicit StandingBy(std::unique_ptr<StandInSession> session) : session_(std::move(session)) {}

  absl::StatusOr<std::optional<std::string>> TakeOver(int round, int64_t term) override {
    v1::Rescue request;
    request.mutable_save()->set_term(term);
    request.set_round(round);
    TP_ASSIGN_OR_RETURN(const v1::Verdict verdict,
                        session_->Call(v1::Rescue::STAGE_TAKE_OVER, std::move(request)));
    if (verdict.chosen().empty()) return std::nullopt;
    v1::Invitation invitation = session_->invitation();
    invitation.set_job_id(RandomId());
    return invitation.SerializeAsString();
  }

  void GiveUp(int round, const absl::Status& failure) override {
    v1::Rescue request;
    request.set_round(round);
    *request.mutable_outcome() = ToProto(failure);
    session_->Call(v1::Rescue::STAGE_CLOSE, std::move(request)).IgnoreError();
  }

 private:
  const std::unique_ptr<StandInSession> session_;
};

}  // namespace

absl::StatusOr<JobOptions> OptionsOf(const v1::KeeperMessage::Hello& hello) {
  JobOptions options{
      .rank = hello.rank(),
      .world_size = hello.world_size(),
      .single_host = hello.single_host(),
      .advertised_host = hello.advertised_host(),
      .connect = {.timeout = absl::Milliseconds(hello.timeout_ms()), .token = hello.token()},
      .memory = hello.memory()};
  if (!hello.coordinator().empty()) {
    // The job's rank 0 already uses the given port, so the stand-ins take a free one.
    TP_ASSIGN_OR_RETURN(const Address address, Address::Parse(hello.coordinator()));
    options.coordinator = Address{address.host, 0}.ToString();
  }
  return options;
}

absl::StatusOr<std::unique_ptr<StandInSession>> StandInSession::Join(Bootstrap bootstrap,
                                                                     const JobOptions& options,
                                                                     const std::string& job) {
  std::unique_ptr<StandInSession> joined(new StandInSession);
  joined->limit_ = std::min(options.connect.timeout, kLongestSilence);
  joined->bootstrap_ = std::move(bootstrap);
  joined->bootstrap_.join.set_stands_in_for(job);
  TP_ASSIGN_OR_RETURN(joined->session_, joined->bootstrap_.Join(options));
  return joined;
}

StandInSession::~StandInSession() {
  if (session_ != nullptr) session_->Leave();
  session_.reset();
  for (const absl::Time end = absl::Now() + kGrace;
       bootstrap_.server != nullptr && !bootstrap_.server->Deserted() && absl::Now() < end;) {
    absl::SleepFor(absl::Milliseconds(2));
  }
}

absl::StatusOr<v1::Verdict> StandInSession::Call(v1::Rescue::Stage stage, v1::Rescue rescue,
                                                 const std::function<bool()>& interrupted) {
  v1::Arrive arrive;
  rescue.set_stage(stage);
  *arrive.mutable_rescue() = std::move(rescue);
  return session_->Call(std::move(arrive), {limit_, interrupted});
}

absl::StatusOr<std::unique_ptr<Authority>> StandBy(const v1::KeeperMessage::Hello& hello,
                                                   const std::string& host) {
  TP_ASSIGN_OR_RETURN(JobOptions options, OptionsOf(hello));
  options.rank = 0;
  options.coordinator.clear();
  options.advertised_host = host;
  options.single_host = Address{host, 0}.IsLoopback();
  options.broadcast = [](const std::string& own) { return own; };
  TP_ASSIGN_OR_RETURN(Bootstrap bootstrap, Bootstrap::Connect(hello.target(), options));
  bootstrap.join.set_world_size(1);
  bootstrap.join.set_stands_by(true);
  TP_ASSIGN_OR_RETURN(auto session,
                      StandInSession::Join(std::move(bootstrap), options, hello.job()));
  // Make one call, since the keeper's lease is known to be in the run once any call has returned.
  TP_RETURN_IF_ERROR(session->session().Call(AgreeOn("stand by", false), {}).status());
  return std::make_unique<StandingBy>(std::move(session));
}

v1::Arrive AgreeOn(std::string_view topic, bool flag) {
  v1::Arrive arrive;
  arrive.mutable_agree()->set_topic(topic);
  arrive.mutable_agree()->set_flags(std::string(1, flag ? 1 : 0));
  return arrive;
}

}  // namespace tiepoint
