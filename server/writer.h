#ifndef TIEPOINT_SERVER_WRITER_H_
#define TIEPOINT_SERVER_WRITER_H_

#include <memory>
#include <string>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "rpc/outbox.h"
#include "server/transfer.h"
#include "server/window_pool.h"
#include "tiepoint/v1/writer.pb.h"

namespace tiepoint {

// The data plane of saves: the memory budget, and the transfers that ranks can attach to.
// Threads may share it.
class Writer {
 public:
  Writer(const ServerOptions& options, std::unique_ptr<MemoryDoor> door)
      : budget_(options, std::move(door)) {}

  PoolBudget& budget() { return budget_; }

  void Add(const std::string& attempt, std::shared_ptr<Transfer> transfer);
  void Remove(const std::string& attempt);

  // One rank's Transfer stream.
  class Stream : public Listener<v1::TransferRequest> {
   public:
    Stream(std::shared_ptr<Transfer::RankOutbox> outbox, Writer& writer)
        : outbox_(std::move(outbox)), writer_(writer) {}
    absl::Status Receive(v1::TransferRequest request) override;

   private:
    const std::shared_ptr<Transfer::RankOutbox> outbox_;
    Writer& writer_;
    std::weak_ptr<Transfer> transfer_;
    int rank_ = -1;
  };

 private:
  PoolBudget budget_;
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<Transfer>> transfers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_WRITER_H_
