#ifndef TIEPOINT_KEEPER_PARITY_PROTECTOR_H_
#define TIEPOINT_KEEPER_PARITY_PROTECTOR_H_

#include <cstdint>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "keeper/peers/peers.h"
#include "tiepoint/v1/parity.pb.h"

namespace tiepoint {

// On a job's first host: a thread that takes all keepers through the calls of parity.proto, for the
// newest snapshot that the ranks have finished. Threads may share it.
class Protector {
 public:
  // Without `with_parity`, it gives up for good on a snapshot that exposes more than a little.
  // `peers` must outlive it.
  Protector(Peers& peers, bool with_parity);
  // Stop the peers first, or it waits for their answers.
  ~Protector();

  void NoteWhole(uint64_t snapshot);
  // It begins no further snapshot.
  void Stop();

 private:
  void Run();
  // Waits for a whole snapshot after `settled`, and returns the newest, or 0 once it is stopped.
  uint64_t AwaitAfter(uint64_t settled, absl::Duration pause);
  absl::StatusOr<std::vector<v1::Exposed>> Expose(uint64_t snapshot);
  absl::Status Protect(uint64_t snapshot);

  Peers& peers_;
  const std::vector<int> hosts_;
  const bool with_parity_;

  absl::Mutex mutex_;
  uint64_t whole_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_KEEPER_PARITY_PROTECTOR_H_
