#ifndef TIEPOINT_KEEPER_STAND_IN_SESSION_H_
#define TIEPOINT_KEEPER_STAND_IN_SESSION_H_

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/embedded/bootstrap.h"
#include "keeper/parity/regroup_service.h"
#include "tiepoint/v1/keeper.pb.h"

namespace tiepoint {

// All stand-ins hear of a death at once, so one that takes longer is lost.
inline constexpr absl::Duration kLongestSilence = absl::Minutes(1);

// For the stand-in of the rank that has sent `hello`.
absl::StatusOr<JobOptions> OptionsOf(const v1::KeeperMessage::Hello& hello);

// A call whose verdict has the OR of the flags.
v1::Arrive AgreeOn(std::string_view topic, bool flag);

// A stand-in's place in a job of stand-ins. Use it from one thread.
class StandInSession {
 public:
  // `job` is the one that it stands in for.
  static absl::StatusOr<std::unique_ptr<StandInSession>> Join(Bootstrap bootstrap,
                                                              const JobOptions& options,
                                                              const std::string& job);
  // Leaves, and if it serves the others, lets them leave too.
  ~StandInSession();

  Session& session() { return *session_; }
  const v1::Invitation& invitation() const { return bootstrap_.invitation; }
  // The timeout for any call but the save itself.
  absl::Duration limit() const { return limit_; }

  absl::StatusOr<v1::Verdict> Call(v1::Rescue::Stage stage, v1::Rescue rescue = {},
                                   const std::function<bool()>& interrupted = nullptr);

 private:
  StandInSession() = default;

  Bootstrap bootstrap_;
  std::unique_ptr<Session> session_;
  absl::Duration limit_;
};

// Makes this keeper a job of its own, which shows in the run that the rescue may still come, even
// if the stand-ins' coordinator is lost. Without a daemon, it serves that job and the later rounds
// at `host`. `hello` is that of any of its ranks.
absl::StatusOr<std::unique_ptr<Authority>> StandBy(const v1::KeeperMessage::Hello& hello,
                                                   const std::string& host);

}  // namespace tiepoint

#endif  // TIEPOINT_KEEPER_STAND_IN_SESSION_H_
