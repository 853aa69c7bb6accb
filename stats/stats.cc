#include "stats/stats.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <set>
#include <span>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "base/status_macros.h"
#include "convert/elements.h"
#include "shard/geometry/device_memory.h"
#include "shard/geometry/geometry.h"

namespace tiepoint {
namespace {

// The destination of a load that keeps no byte. The load's threads tally each range while it is
// still in their cache.
class TallyMemory : public IndirectMemory,
                    public ViewableMemory,
                    public std::enable_shared_from_this<TallyMemory> {
 public:
  TallyMemory(DType dtype, std::atomic<int64_t>& done) : dtype_(dtype), done_(done) {}

  absl::Status Read(int64_t /*offset*/, std::span<std::byte> /*out*/) override {
    return absl::InternalError("a tally cannot be read back");
  }
  absl::Status Write(int64_t /*offset*/, std::span<const std::byte> in) override {
    const ValueTally more = ValueTally::Of(dtype_, in);
    done_ += std::ssize(in);
    const absl::MutexLock lock(mutex_);
    tally_.Add(more);
    return absl::OkStatus();
  }
  // The order of the elements does not matter, so a transposed tensor comes in long runs too.
  absl::StatusOr<Memory> ViewOf(int64_t /*origin*/, const Shape& /*size*/,
                                const Shape& /*strides*/) override {
    return Memory(shared_from_this());
  }

  Magnitudes Result() {
    const absl::MutexLock lock(mutex_);
    return tally_.Result();
  }

 private:
  const DType dtype_;
  std::atomic<int64_t>& done_;
  absl::Mutex mutex_;
  ValueTally tally_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

bool IsStepCount(const TensorInfo& tensor) {
  return tensor.part == kStatePart && Volume(tensor.shape) == 1 && tensor.name.ends_with("/step");
}

std::vector<const TensorInfo*> TensorsToTally(const Checkpoint& checkpoint,
                                              const NameFilter& only) {
  std::vector<const TensorInfo*> tensors;
  std::set<std::pair<std::string_view, std::string_view>> ties;
  // An alias stands for its tie only where the kept name is not asked for.
  for (const bool aliases : {false, true}) {
    for (const TensorInfo& one : checkpoint.tensors()) {
      if ((one.name != one.kept_name) == aliases && CanTally(one.dtype) &&
          (!only || only(one.part, one.name)) && ties.emplace(one.part, one.kept_name).second) {
        tensors.push_back(&one);
      }
    }
  }
  return tensors;
}

absl::StatusOr<std::vector<TensorStats>> StatsOf(const Checkpoint& checkpoint,
                                                 const NameFilter& only, const Progress& progress) {
  std::atomic<int64_t> done = 0;
  int64_t total = 0;
  State state;
  std::vector<TensorStats> all;
  std::vector<std::shared_ptr<TallyMemory>> tallies;
  for (const TensorInfo* tensor : TensorsToTally(checkpoint, only)) {
    all.push_back({tensor});
    tallies.push_back(std::make_shared<TallyMemory>(tensor->dtype, done));
    PartOf(state, tensor->part)
        .Add(tensor->name, Tensor::Whole(tensor->dtype, tensor->shape, Memory(tallies.back())));
    total += tensor->size;
  }
  absl::Status stopped;
  const auto interrupted = [&] {
    stopped.Update(progress(done, total));
    return !stopped.ok();
  };
  const absl::Status read = checkpoint.Read(state, {.interrupted = interrupted});
  TP_RETURN_IF_ERROR(stopped);
  TP_RETURN_IF_ERROR(read);
  for (size_t i = 0; i < all.size(); ++i) all[i].values = tallies[i]->Result();
  std::ranges::stable_sort(all, std::greater(), [](const TensorStats& one) {
    return std::tuple(one.values.non_finite > 0, !IsStepCount(*one.tensor), one.values.largest);
  });
  return all;
}

}  // namespace tiepoint
