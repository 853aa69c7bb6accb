#ifndef TIEPOINT_CLIENT_SESSION_COLLECTIVE_CALL_H_
#define TIEPOINT_CLIENT_SESSION_COLLECTIVE_CALL_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/session/coordinator_stream.h"
#include "client/session/sender.h"
#include "client/session/stall_timer.h"
#include "shard/plan/declaration.h"
#include "tiepoint/client/options.h"
#include "tiepoint/v1/coordinator.pb.h"

namespace tiepoint {

// The coordinator enforces the deadline, since it knows who is missing. A rank gives up by itself
// only this much later, and waits this long for the answer to an Abort or a Leave.
inline constexpr absl::Duration kGrace = absl::Seconds(2);

v1::NanReport NanReportOf(const Declaration& declaration, const NanFinder& found);

// What one save leaves for the next.
struct SaveLinks {
  WriterLinks writers;
  // The layout that the coordinator has, and the epoch of the stream that brought it.
  std::string uploaded_layout;
  uint64_t upload_epoch = 0;
  std::string outline;  // of that layout
  // If set, it is told a save's name and attempt before this rank lets that be committed.
  std::function<void(const std::string&, const std::string&)> before_report;
};

// One call of a session, from its Arrive to its verdict, over as many streams and coordinators as
// that takes.
class CollectiveCall {
 public:
  // `declaration` is null unless it is a save.
  CollectiveCall(CoordinatorStream& stream, SaveLinks& links, v1::Arrive arrive,
                 const Declaration* declaration, const WaitOptions& wait,
                 absl::Duration default_timeout);

  absl::StatusOr<v1::Verdict> Run();

 private:
  std::optional<v1::Verdict> ReadNews();
  // Sends all of this call's messages on the present stream, unless that has been done. Returns the
  // verdict if an earlier coordinator turns out to have committed the save.
  absl::StatusOr<std::optional<v1::Verdict>> CatchUp();
  absl::StatusOr<std::optional<v1::Verdict>> Recall();
  void SendArrive();
  void SendOutline();
  // `field` is that of v1::Upload.
  void Upload(std::string_view bytes, std::string* (v1::Upload::*field)());
  v1::Report ReportOf(const Sender& sender) const;
  void SendReport();
  // False if there was nothing to do.
  bool Work();
  void Abort(const absl::Status& cause);
  void SendAbort();
  absl::Status Silence() const;
  absl::Status WithoutVerdict(const absl::Status& cause) const;

  CoordinatorStream& stream_;
  SaveLinks& links_;
  v1::Arrive arrive_;
  const Declaration* const declaration_;
  StallTimer timer_;

  uint64_t epoch_ = 0;  // of the stream that has heard everything
  std::string incarnation_;
  int restarts_ = 0;
  std::string attempt_;
  bool is_survey_ = false;
  std::unique_ptr<Sender> sender_;
  std::optional<v1::Report> report_;
  // Nothing is committed without this rank's report, so until one is sent a failure is certain.
  std::string reported_attempt_;
  absl::Status aborted_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_SESSION_COLLECTIVE_CALL_H_
