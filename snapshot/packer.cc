#include "snapshot/packer.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "base/parallel.h"
#include "base/status_macros.h"
#include "shard/geometry/device_memory.h"
#include "shard/geometry/uncached_copy.h"

namespace tiepoint {
namespace {

constexpr int kWorkers = 4;
constexpr int64_t kShare = 32 << 20;
constexpr int64_t kCacheLine = 64;

}  // namespace

absl::Status Packer::Pack(std::span<Fragment> fragments, bool owned_too, Room room) {
  Copies now;
  Copies later;
  std::vector<std::pair<Fragment*, ByteRange>> places;
  places.reserve(fragments.size());
  int64_t size = 0;
  for (const bool is_later : {false, true}) {
    Copies& copies = is_later ? later : now;
    copies.from_host.reserve(fragments.size());
    for (Fragment& fragment : fragments) {
      const View& view = fragment.view;
      if ((view.memory.owner != nullptr && !owned_too) || view.memory.copy_later != is_later)
        continue;
      const ByteRange place{size, size + view.runs.bytes()};
      (DeviceMemory::Of(view.memory) == nullptr ? copies.from_host : copies.from_devices)
          .push_back({view, place});
      places.emplace_back(&fragment, place);
      size += (place.size() + kCacheLine - 1) / kCacheLine * kCacheLine;
    }
  }
  TP_ASSIGN_OR_RETURN(buffer_, room(size));
  TP_RETURN_IF_ERROR(Make(now, kWorkers));
  later_ = std::move(later);
  for (const auto& [fragment, place] : places) {
    fragment->view = {&buffer_->bytes()[place.begin], Runs(0, {}, {}, place.size())};
  }
  return absl::OkStatus();
}

absl::Status Packer::Complete() {
  // Use few threads, as the trainer is running, and so are the host's other ranks.
  const int cores = static_cast<int>(std::thread::hardware_concurrency());
  return Make(std::exchange(later_, {}), std::clamp(cores / 8, 1, kWorkers));
}

absl::Status Packer::Make(const Copies& copies, int workers) const {
  const std::vector<Copy>& host = copies.from_host;
  const ByteRange all =
      host.empty() ? ByteRange() : ByteRange{host.front().place.begin, host.back().place.end};
  // The devices' task comes first, and has a thread of its own.
  const int first = copies.from_devices.empty() ? 0 : 1;
  const int64_t tasks = first + ((all.size() + kShare - 1) / kShare);
  if (tasks == 0) return absl::OkStatus();
  return ParallelFor(tasks, first + workers, [&](size_t index, int) {
    const int64_t share = static_cast<int64_t>(index) - first;
    if (share < 0) return CopyFromDevices(copies.from_devices);
    return CopyFromHost(host, {all.begin + (share * kShare), all.begin + ((share + 1) * kShare)});
  });
}

absl::Status Packer::CopyFromHost(std::span<const Copy> copies, ByteRange share) const {
  auto copy =
      std::ranges::upper_bound(copies, share.begin, {}, [](const Copy& c) { return c.place.end; });
  for (; copy != copies.end() && copy->place.begin < share.end; ++copy) {
    const ByteRange part{std::max(copy->place.begin, share.begin),
                         std::min(copy->place.end, share.end)};
    const int64_t start = part.begin - copy->place.begin;
    const std::span<std::byte> target = buffer_->bytes().subspan(part.begin, part.size());
    if (const auto direct = copy->source.Direct({start, start + part.size()}); !direct.empty()) {
      CopyUncached(direct, target.data());
    } else {
      TP_RETURN_IF_ERROR(copy->source.Gather(start, target));
    }
  }
  return absl::OkStatus();
}

absl::Status Packer::CopyFromDevices(std::span<const Copy> copies) const {
  const std::shared_ptr<DeviceCopier> copier =
      DeviceMemory::Of(copies.front().source.memory)->copier();
  // Wait before pinning, which may wait for the queued work too, but has no timeout.
  TP_RETURN_IF_ERROR(copier->AwaitQueued());
  TP_RETURN_IF_ERROR(buffer_->Pin(copier));
  std::vector<DeviceCopier::Read> reads;
  for (const Copy& copy : copies) {
    DeviceMemory* memory = DeviceMemory::Of(copy.source.memory);
    int64_t at = copy.place.begin;
    copy.source.runs.ForEach({0, copy.place.size()}, [&](int64_t address, int64_t length) {
      for (const int64_t end = at + length; at < end;) {
        const int64_t count = std::min(end, buffer_->EndOfStretch(at)) - at;
        reads.push_back({memory, address, buffer_->bytes().subspan(at, count)});
        address += count;
        at += count;
      }
    });
  }
  return copier->ReadAll(reads);
}

}  // namespace tiepoint
