#ifndef TIEPOINT_BENCH_PROGRAMS_LARGE_JOB_DISCARDING_WRITER_H_
#define TIEPOINT_BENCH_PROGRAMS_LARGE_JOB_DISCARDING_WRITER_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "rpc/client_stream.h"
#include "rpc/connection.h"
#include "server/writer/share_reporter.h"
#include "server/writer/share_windows.h"
#include "store/storage.h"
#include "tiepoint/v1/roster.pb.h"

namespace tiepoint::bench {

// A writer that derives its windows and reports on them as a real one does. It takes every tensor
// for zeros, and so writes only the headers and leaves holes for the rest.
class DiscardingWriter {
 public:
  DiscardingWriter(const Connection& coordinator, Storage& storage, int host);

  // Answers what has come, and writes up to this part of its share. A failure ends the program.
  void Advance(double part);

  bool is_enlisted() const { return is_enlisted_; }
  bool is_busy() const { return reporter_.has_value(); }
  // Of its last share.
  int64_t bytes() const { return bytes_; }
  int64_t windows() const { return share_.windows(); }

 private:
  void Take(v1::EnlistResponse order);
  void Tell(v1::EnlistRequest note);
  v1::Written Write(const WindowPlan& window);

  const Connection connection_;
  Storage& storage_;
  WakeSignal wake_;
  ClientStream<v1::EnlistRequest, v1::EnlistResponse> stream_;
  bool is_enlisted_ = false;
  std::chrono::milliseconds beat_{250};
  std::chrono::steady_clock::time_point last_said_;

  std::string attempt_;
  v1::Share share_;
  std::string plan_text_;
  std::optional<ShareWindows> plan_;
  std::optional<ShareReporter> reporter_;
  int64_t bytes_ = 0;
  int64_t written_ = 0;
  size_t next_ = 0;
};

}  // namespace tiepoint::bench

#endif  // TIEPOINT_BENCH_PROGRAMS_LARGE_JOB_DISCARDING_WRITER_H_
