#ifndef TIEPOINT_RPC_OUTBOX_H_
#define TIEPOINT_RPC_OUTBOX_H_

#include "absl/status/status.h"

namespace tiepoint {

// The sending side of a server's stream. Threads may share it. Neither call blocks, and both do
// nothing once the stream has ended.
template <typename Message>
class Outbox {
 public:
  virtual ~Outbox() = default;
  virtual void Send(Message message) = 0;
  // Ends the stream after what has been sent.
  virtual void Close(const absl::Status& status) = 0;
};

// The receiving side. It is called by one thread at a time, must not block, and is destroyed when
// no more will come.
template <typename Message>
class Listener {
 public:
  virtual ~Listener() = default;
  // A failure ends the stream.
  virtual absl::Status Receive(Message message) = 0;
};

}  // namespace tiepoint

#endif  // TIEPOINT_RPC_OUTBOX_H_
