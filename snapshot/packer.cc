#include "snapshot/packer.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <stop_token>
#include <thread>
#include <utility>
#include <vector>

#include "base/parallel.h"
#include "base/status_macros.h"
#include "snapshot/uncached_copy.h"

namespace tiepoint {
namespace {

constexpr int kWorkers = 4;
constexpr int64_t kShare = 32 << 20;
constexpr int64_t kCacheLine = 64;

}  // namespace

absl::Status Packer::Pack(std::span<Fragment> fragments, bool owned_too, Room room) {
  std::vector<Copy> now;
  std::vector<Copy> later;
  std::vector<std::pair<Fragment*, ByteRange>> places;
  int64_t size = 0;
  for (const bool is_later : {false, true}) {
    for (Fragment& fragment : fragments) {
      const View& view = fragment.view;
      if ((view.memory.owner != nullptr && !owned_too) || view.memory.copy_later != is_later)
        continue;
      const ByteRange place{size, size + view.runs.bytes()};
      (is_later ? later : now).push_back({view, place});
      places.emplace_back(&fragment, place);
      size += (place.size() + kCacheLine - 1) / kCacheLine * kCacheLine;
    }
  }
  TP_ASSIGN_OR_RETURN(room_, room(size));
  TP_RETURN_IF_ERROR(Make(now, kWorkers));
  later_ = std::move(later);
  for (const auto& [fragment, place] : places) {
    fragment->view = {&room_[place.begin], Runs(0, {}, {}, place.size())};
  }
  return absl::OkStatus();
}

absl::Status Packer::Complete() {
  // The trainer is running, and so are the host's other ranks.
  const int cores = static_cast<int>(std::thread::hardware_concurrency());
  return Make(std::exchange(later_, {}), std::clamp(cores / 8, 1, kWorkers));
}

absl::Status Packer::Make(std::span<const Copy> copies, int workers) const {
  if (copies.empty()) return absl::OkStatus();
  const ByteRange all{copies.front().place.begin, copies.back().place.end};
  return ParallelFor((all.size() + kShare - 1) / kShare, workers, [&](size_t index, int) {
    const int64_t begin = all.begin + (static_cast<int64_t>(index) * kShare);
    auto copy =
        std::ranges::upper_bound(copies, begin, {}, [](const Copy& c) { return c.place.end; });
    for (; copy != copies.end() && copy->place.begin < begin + kShare; ++copy) {
      const ByteRange part{std::max(copy->place.begin, begin),
                           std::min(copy->place.end, begin + kShare)};
      const int64_t start = part.begin - copy->place.begin;
      const std::span<std::byte> target = room_.subspan(part.begin, part.size());
      if (const auto direct = copy->source.Direct({start, start + part.size()}); !direct.empty()) {
        CopyUncached(direct, target.data());
      } else {
        TP_RETURN_IF_ERROR(copy->source.Gather(start, target));
      }
    }
    return absl::OkStatus();
  });
}

}  // namespace tiepoint
