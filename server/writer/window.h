#ifndef TIEPOINT_SERVER_WRITER_WINDOW_H_
#define TIEPOINT_SERVER_WRITER_WINDOW_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/writer/share_windows.h"
#include "shard/geometry/runs.h"
#include "tiepoint/v1/roster.pb.h"
#include "tiepoint/v1/writer.pb.h"

namespace tiepoint {

// One window while it is being filled: what to ask of whom, and the check of what came.
class Window {
 public:
  // `buffer` is at `pool_offset` in the pool, and has room for any window. The header's bytes are
  // put in at once. All must outlive the window.
  Window(const ShareWindows& share, const WindowPlan& plan, std::span<std::byte> buffer,
         int64_t pool_offset);

  // By rank.
  const std::map<int, v1::Ask>& asks() const { return asks_; }

  // Takes a rank's answer to its ask, and copies its payload, if any, into place.
  absl::Status Accept(int rank, const v1::Answer& answer);

  // Once all have answered: checksums the buffer, and compares that with what the ranks computed
  // from their own memory. If a tensor's bytes differ, it also sets `garbled`.
  absl::StatusOr<v1::Written> Check(const v1::Share& share,
                                    std::optional<v1::EnlistRequest::Garbled>& garbled) const;

  std::span<const std::byte> bytes() const { return bytes_; }

 private:
  struct Segment : ShareWindows::Segment {
    int64_t in_window = 0;
    uint64_t digest = 0;  // the XOR of the answers so far
  };
  struct Slice {
    size_t segment = 0;
    const Runs* runs = nullptr;
  };

  const ShareWindows& share_;
  const WindowPlan& plan_;
  std::span<std::byte> bytes_;
  std::vector<Segment> segments_;
  std::map<int, v1::Ask> asks_;
  std::map<int, std::vector<Slice>> slices_;  // matches asks_
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_WRITER_WINDOW_H_
