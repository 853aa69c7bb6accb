#ifndef TIEPOINT_SERVER_WRITER_SHARE_WINDOWS_H_
#define TIEPOINT_SERVER_WRITER_SHARE_WINDOWS_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "shard/geometry/coverage.h"
#include "shard/geometry/runs.h"
#include "store/storage.h"
#include "tiepoint/v1/roster.pb.h"

namespace tiepoint {

// What an aligned stretch of one file is made of: some of its header, and then some tensors.
struct WindowPlan {
  int file = 0;       // a position in ShareWindows::files()
  int lead_rank = 0;  // the rank that gives the largest slice
  ByteRange range;
  int64_t number = 0;  // in the files' order
  // Positions in the share's headers and tensors.
  ByteRange header;
  int first_tensor = 0;
  int end_tensor = 0;
};

// The windows that a writer has derived from the plan of its share. Immutable.
class ShareWindows {
 public:
  struct File {
    std::string path;  // within Share.folder
    int64_t size = 0;
  };
  // What one window holds of one tensor.
  struct Segment {
    int tensor = 0;
    int placement = 0;
    ByteRange in_tensor;
    int64_t tensor_bytes = 0;
  };

  // Takes a serialised v1::SharePlan. kInvalidArgument if it does not fit.
  static absl::StatusOr<ShareWindows> Of(const v1::Share& share, std::string_view plan,
                                         int64_t window_size);

  const std::vector<File>& files() const { return files_; }
  // In the order of writing, which takes the ranks in turn.
  const std::vector<WindowPlan>& windows() const { return windows_; }
  std::string_view HeaderOf(const WindowPlan& window) const {
    return std::string_view(headers_).substr(window.header.begin, window.header.size());
  }
  // The window's file in this attempt.
  SharedFile FileOf(const v1::Share& share, const WindowPlan& window) const;
  // For each of the window's tensors.
  Segment SegmentOf(const WindowPlan& window, int tensor) const;
  // Calls visit(rank, fragment, its runs in the tensor). Replicas take turns.
  template <typename Visit>
  void ForEachSlice(const WindowPlan& window, const Segment& segment, Visit visit) const;

 private:
  struct Rule {
    Cover cover;
    int64_t bytes = 0;
    int slot_count = 0;
  };
  struct PlacedTensor {
    int file = 0;
    int placement = 0;
    ByteRange in_file;
    int rule = 0;
    int first_fragment = 0;
  };

  absl::Status AddFiles(const v1::SharePlan& plan);
  bool LiesIn(int file, int64_t begin, int64_t size) const;
  absl::Status AddRule(const v1::SharePlan::Rule& described);
  absl::Status AddTensors(const v1::SharePlan& plan);
  absl::Status Cut(const v1::Share& share, const v1::SharePlan& plan, int64_t window_size);
  // Also checks that its slices leave no byte out.
  absl::Status FindLeadRank(WindowPlan& window) const;
  void TakeRanksInTurn(int first_file);

  std::vector<File> files_;
  std::vector<Rule> rules_;
  std::vector<PlacedTensor> tensors_;
  std::vector<int32_t> fragments_;
  std::string headers_;
  std::vector<WindowPlan> windows_;
};

template <typename Visit>
void ShareWindows::ForEachSlice(const WindowPlan& window, const Segment& segment,
                                Visit visit) const {
  const PlacedTensor& tensor = tensors_[segment.tensor];
  const Cover& cover = rules_[tensor.rule].cover;
  cover.ForEachIn(segment.in_tensor, [&](size_t region, const Runs& runs) {
    const auto& holders = cover.regions()[region].holders;
    const Holder& holder = holders[(window.number + region) % holders.size()];
    visit(holder.rank, fragments_[tensor.first_fragment + holder.slot], runs);
  });
}

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_WRITER_SHARE_WINDOWS_H_
