#ifndef TIEPOINT_SERVER_WRITER_WINDOW_H_
#define TIEPOINT_SERVER_WRITER_WINDOW_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "shard/geometry/runs.h"
#include "tiepoint/v1/roster.pb.h"
#include "tiepoint/v1/writer.pb.h"

namespace tiepoint {

// One window while it is being filled: what to ask of whom, and the check of what came.
class Window {
 public:
  // `buffer` is at `pool_offset` in the pool. The header's bytes are put in at once. The plan must
  // outlive the window. kInvalidArgument if it does not fit.
  static absl::StatusOr<Window> Of(const v1::WindowPlan& plan, std::span<std::byte> buffer,
                                   int64_t pool_offset);

  // By rank.
  const std::map<int, v1::Ask>& asks() const { return asks_; }

  // Takes a rank's answer to its ask, and copies its payload, if any, into place.
  absl::Status Accept(int rank, const v1::Answer& answer);

  // Once all have answered: checksums the buffer, and compares that with what the ranks computed
  // from their own memory.
  absl::Status Check(int64_t block_size, v1::Written& written) const;

  std::span<const std::byte> bytes() const { return bytes_; }

 private:
  struct Segment {
    ByteRange in_tensor;
    int64_t in_window = 0;
    uint64_t digest = 0;  // the XOR of the answers so far
  };
  struct Slice {
    size_t segment = 0;
    Runs runs;
  };

  explicit Window(const v1::WindowPlan& plan) : plan_(&plan) {}

  const v1::WindowPlan* plan_;
  std::span<std::byte> bytes_;
  std::vector<Segment> segments_;  // matches the plan's
  std::map<int, v1::Ask> asks_;
  std::map<int, std::vector<Slice>> slices_;  // matches asks_
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_WRITER_WINDOW_H_
