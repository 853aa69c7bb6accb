#ifndef TIEPOINT_SERVER_COORDINATOR_MEMBERS_H_
#define TIEPOINT_SERVER_COORDINATOR_MEMBERS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/coordinator/collective.h"
#include "server/options.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// Who belongs to one job, and which of them are connected, away, dead or gone. Not thread-safe.
class Members {
 public:
  struct Member {
    std::shared_ptr<SessionOutbox> outbox;  // null while it is not connected
    std::string host;
    uint64_t skipped = 0;              // as in Resume
    std::shared_ptr<Collective> call;  // the rank's last call
    v1::Upload upload;
    std::shared_ptr<const std::string> boxes;
    int64_t declared_bytes = 0;  // in `upload` and `boxes`, and in an outline that its call took
  };

  Members(const ServerOptions& options, const v1::Join& first);

  // As Job::Admit.
  std::optional<absl::Status> Admit(const v1::Join& join,
                                    const std::shared_ptr<SessionOutbox>& outbox);

  // Null unless `stream` is the rank's present one.
  Member* Find(int rank, const SessionOutbox* stream);
  Member& at(int rank) { return members_.at(rank); }

  // Adds to a member's upload, within the limits.
  absl::Status Append(Member& member, const v1::Upload& upload);
  // Takes the upload, and keeps its boxes unless those are said to be the same as before.
  v1::Upload TakeUpload(Member& member, bool has_boxes);

  void Leave(int rank);
  void Disconnect(int rank);
  void SendToAll(const v1::AttendResponse& response) const;
  void CloseAll(const absl::Status& cause);

  // True if a rank has now been away for too long.
  bool Tick(absl::Duration elapsed);

  // Takes no more new ranks.
  void Seal() { sealed_ = true; }
  // Stays open a little longer, to tell latecomers of a failure.
  void LingerAfterFailure();

  // Why no call can succeed at present.
  absl::Status Fault() const;
  bool all_connected() const { return connected_ == world_size_; }
  // As Joined.job.
  const std::string& key() const { return key_; }
  // Whether a rank that was told this key is of this launch.
  bool Knows(const std::string& key) const { return key == key_ || id_is_unique_; }
  // No rank is connected or expected. That is final.
  bool deserted() const { return sealed_ && connected_ == 0 && away_.empty(); }

 private:
  std::optional<absl::Status> AdmitNew(const v1::Join& join);
  std::optional<absl::Status> AdmitAgain(const v1::Join& join);
  bool WantsWriter(const v1::Join& join);
  void Depart(int rank);

  const ServerOptions& options_;
  const int world_size_;
  const bool id_is_unique_;
  const std::string key_;
  const std::string incarnation_;

  std::map<int, Member> members_;
  int connected_ = 0;
  std::map<int, absl::Duration> away_;  // by rank, how long it has been away
  std::set<int> dead_;
  std::set<std::string> writer_hosts_;
  int64_t declared_bytes_ = 0;

  bool sealed_ = false;
  int joins_ = 0;
  int expected_joins_;
  // How much longer it stays unsealed with no rank connected.
  absl::Duration linger_;
  absl::Status broken_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_COORDINATOR_MEMBERS_H_
