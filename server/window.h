#ifndef TIEPOINT_SERVER_WINDOW_H_
#define TIEPOINT_SERVER_WINDOW_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "shard/merge_plan.h"
#include "shard/runs.h"
#include "store/file_plan.h"
#include "tiepoint/v1/writer.pb.h"

namespace tiepoint {

// What follows from the ranks' layouts, and can be used again while they stay the same.
struct SavePlan {
  MergePlan merge;
  FilePlan files;
};

// An aligned stretch of one planned file.
struct WindowPlace {
  int file = 0;
  ByteRange range;
};

// Every file in order, each in at least one window.
std::vector<WindowPlace> CutIntoWindows(const FilePlan& files, int64_t window_size);

// The checksum of what one window holds of one placement.
struct SegmentChecksum {
  size_t placement = 0;
  int64_t size = 0;
  uint64_t checksum = 0;
};

// One window while it is being filled: what to ask of whom, and the check of what came.
class Window {
 public:
  // `buffer` is at `pool_offset` in the pool. Any part of the file's header is put in at once.
  Window(const SavePlan& plan, int64_t number, WindowPlace place, std::byte* buffer,
         int64_t pool_offset);

  // By rank. Replicas take turns from window to window.
  const std::map<int, v1::Ask>& asks() const { return asks_; }

  // Takes a rank's answer to its ask, and copies its payload, if any, into place.
  absl::Status Accept(int rank, const v1::Answer& answer);

  // Once all have answered: checksums the buffer, and compares that with what the ranks computed
  // from their own memory. `blocks` are those of the whole file.
  absl::Status Check(int64_t block_size, std::span<uint64_t> blocks,
                     std::vector<SegmentChecksum>& segments) const;

  std::span<const std::byte> bytes() const {
    return {buffer_, static_cast<size_t>(place_.range.size())};
  }

 private:
  // What the window holds of one placement.
  struct Segment {
    size_t placement = 0;
    ByteRange in_tensor;
    int64_t in_window = 0;
    uint64_t digest = 0;  // the XOR of the answers so far
  };
  struct Slice {
    size_t segment = 0;
    Runs runs;
  };

  absl::Status Corrupted(size_t segment) const;

  const SavePlan& plan_;
  const PlannedFile& file_;
  const WindowPlace place_;
  std::byte* const buffer_;
  std::vector<Segment> segments_;
  std::map<int, v1::Ask> asks_;
  std::map<int, std::vector<Slice>> slices_;  // matches asks_
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_WINDOW_H_
