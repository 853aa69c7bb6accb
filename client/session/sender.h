#ifndef TIEPOINT_CLIENT_SESSION_SENDER_H_
#define TIEPOINT_CLIENT_SESSION_SENDER_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/time/time.h"
#include "base/posix.h"
#include "rpc/client_stream.h"
#include "rpc/connection.h"
#include "shard/geometry/checksum.h"
#include "shard/geometry/fragment.h"
#include "shard/geometry/slice_copy.h"
#include "tiepoint/client/options.h"
#include "tiepoint/v1/coordinator.pb.h"
#include "tiepoint/v1/writer.pb.h"

namespace tiepoint {

// A rank's ways to the writers, kept from save to save.
struct WriterLinks {
  struct Link {
    // Never the coordinator's, so that no control message queues behind payload.
    Connection connection;
    std::string pool_secret;
    Mapping pool;  // empty if the bytes go over gRPC
  };

  Connection coordinator;
  int rank = 0;
  Transport transport = Transport::kAuto;
  std::map<std::string, Link> by_address;  // as in Assignment.writers
};

// A rank's share of one attempt: it answers the writers' asks, and while there are none, digests
// the copies that it is to digest. It attaches again where a stream breaks. It works in short
// steps on the caller's thread.
class Sender {
 public:
  // kRepeated is work that brings the save no further, as after a broken stream.
  enum class Step { kWorked, kRepeated, kIdle, kDone };

  // All but the assignment must outlive it. `wake` is notified when an idle sender has work again.
  Sender(WriterLinks& links, WakeSignal& wake, std::span<const Fragment> fragments,
         v1::Assignment assignment, absl::Duration timeout);

  absl::StatusOr<Step> Advance();

  // Complete once Advance has said kDone.
  const v1::Report& report() const { return report_; }
  const NanFinder& nans() const { return nans_; }

 private:
  using Clock = std::chrono::steady_clock;
  struct Attachment {
    WriterLinks::Link* link = nullptr;
    bool beside_coordinator = false;
    std::unique_ptr<ClientStream<v1::TransferRequest, v1::TransferResponse>> stream;
    std::deque<v1::Ask> asks;  // of this stream, not yet answered
    Clock::time_point opened;
    std::optional<Clock::time_point> unanswered_since;
    absl::Status lost;
    bool done = false;
  };

  absl::Status Link();
  void Attach(Attachment& attachment);
  // False if there was nothing to do.
  absl::StatusOr<bool> Serve(Attachment& attachment);
  absl::Status Handle(Attachment& attachment, v1::TransferResponse response);
  absl::Status AnswerNext(Attachment& attachment);
  absl::Status Answer(const v1::Ask& ask, std::span<std::byte> pool, v1::Answer& answer);
  absl::Status DigestCopies();
  absl::StatusOr<const Fragment*> FragmentAt(int number);

  WriterLinks& links_;
  WakeSignal& wake_;
  const std::span<const Fragment> fragments_;
  const v1::Assignment assignment_;
  const absl::Duration longest_unanswered_;
  std::deque<Attachment> attachments_;  // whose turn is next comes first
  absl::Status linked_;
  absl::flat_hash_set<int64_t> answered_;  // the numbers of the windows that were answered
  std::map<int, Fragment> alone_;          // Fragment::Alone, for asks by a complemented number
  SliceCopier copier_;
  NanFinder nans_;
  v1::Report report_;
  // Of the fragment that is being digested.
  SparseDigest digest_;
  int64_t digested_ = 0;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_SESSION_SENDER_H_
