#ifndef TIEPOINT_SERVER_WRITER_WRITER_H_
#define TIEPOINT_SERVER_WRITER_WRITER_H_

#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "rpc/outbox.h"
#include "rpc/shared_memory.h"
#include "server/options.h"
#include "server/writer/share_writer.h"
#include "server/writer/window_pool.h"
#include "tiepoint/v1/roster.pb.h"
#include "tiepoint/v1/writer.pb.h"

namespace tiepoint {

// The data plane of saves: the memory budget, and the transfers that ranks can attach to. It does
// what a coordinator says, be that in this process or in another. Threads may share it.
class Writer {
 public:
  Writer(const ServerOptions& options, std::unique_ptr<FdServer> fd_server)
      : options_(options), budget_(options, std::move(fd_server)) {}
  ~Writer() { Reset(); }

  // Does not block. What it has to say of a share goes to the `notify` that came with that.
  void TakeOrder(v1::EnlistResponse order, const ShareWriter::Notify& notify);

  // Gives up every share, and waits until that has been done.
  void Reset();

  bool idle() const;

  // One rank's Transfer stream.
  class Stream : public Listener<v1::TransferRequest> {
   public:
    Stream(std::shared_ptr<ShareWriter::RankOutbox> outbox, Writer& writer)
        : outbox_(std::move(outbox)), writer_(writer) {}
    absl::Status Receive(v1::TransferRequest request) override;

   private:
    const std::shared_ptr<ShareWriter::RankOutbox> outbox_;
    Writer& writer_;
    std::weak_ptr<ShareWriter> share_writer_;
    int rank_ = -1;
  };

 private:
  struct Running {
    std::shared_ptr<ShareWriter> share_writer;
    std::jthread thread;
  };

  void Begin(const std::string& attempt, v1::Share share, const ShareWriter::Notify& notify);
  std::shared_ptr<ShareWriter> Find(const std::string& attempt) const;

  const ServerOptions& options_;
  PoolBudget budget_;
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<std::string, Running> running_ ABSL_GUARDED_BY(mutex_);  // by attempt
  // A thread cannot join itself, so each share's thread is joined by the next one to end.
  std::jthread last_ended_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_WRITER_WRITER_H_
