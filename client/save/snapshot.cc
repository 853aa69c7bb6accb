#include "client/save/snapshot.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/parallel.h"
#include "base/status_macros.h"

namespace tiepoint {
namespace {

constexpr int kWorkers = 4;
constexpr int64_t kShare = 32 << 20;
constexpr int64_t kCacheLine = 64;

struct Copy {
  Fragment* fragment;
  ByteRange place;  // in the buffer
};

}  // namespace

absl::Status Snapshot::Take(std::span<Fragment> fragments) {
  std::vector<Copy> copies;
  int64_t size = 0;
  for (Fragment& fragment : fragments) {
    if (fragment.view.memory.owner != nullptr) continue;
    const int64_t bytes = fragment.view.runs.bytes();
    copies.push_back({&fragment, {size, size + bytes}});
    size += (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
  }
  if (size > std::ssize(buffer_.bytes())) {
    buffer_ = Mapping();
    // Pages cost nothing until they are touched, so there is room for a state that grows a little.
    TP_ASSIGN_OR_RETURN(buffer_, Mapping::Create(size + (size / 8)));
  }
  const std::span<std::byte> buffer = buffer_.bytes();

  TP_RETURN_IF_ERROR(ParallelFor((size + kShare - 1) / kShare, kWorkers, [&](size_t index, int) {
    const int64_t begin = static_cast<int64_t>(index) * kShare;
    auto copy =
        std::ranges::upper_bound(copies, begin, {}, [](const Copy& c) { return c.place.end; });
    for (; copy != copies.end() && copy->place.begin < begin + kShare; ++copy) {
      const ByteRange part{std::max(copy->place.begin, begin),
                           std::min(copy->place.end, begin + kShare)};
      TP_RETURN_IF_ERROR(copy->fragment->view.Gather(part.begin - copy->place.begin,
                                                     buffer.subspan(part.begin, part.size())));
    }
    return absl::OkStatus();
  }));
  for (const auto& [fragment, place] : copies) {
    fragment->view = {&buffer[place.begin], Runs(0, {}, {}, place.size())};
  }
  return absl::OkStatus();
}

}  // namespace tiepoint
