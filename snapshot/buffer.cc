#include "snapshot/buffer.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <stop_token>
#include <utility>

#include "base/parallel.h"
#include "base/status_macros.h"

namespace tiepoint {
namespace {

constexpr int64_t kHugePage = 2 << 20;
constexpr int64_t kGrowingStep = 64 * kHugePage;
// The bytes pinned in one call. The trainer's calls to the driver wait while it pins, and some
// kernels refuse more than 2 GB.
constexpr int64_t kStretch = 64 * kHugePage;
constexpr int kTouchers = 4;

}  // namespace

absl::Status SnapshotBuffer::Grow(int64_t bytes, absl::FunctionRef<absl::Status()> check_room,
                                  const std::stop_token& stop) {
  if (bytes <= size_) return absl::OkStatus();
  TP_RETURN_IF_ERROR(check_room());
  bytes = (bytes + kHugePage - 1) / kHugePage * kHugePage;
  if (bytes > std::ssize(mapping_.bytes())) {
    // Addresses cost nothing, so there is room for a state that grows a little.
    TP_ASSIGN_OR_RETURN(Mapping larger, Mapping::Create(bytes + (bytes / 8), fd_));
    Unmap();
    mapping_ = std::move(larger);
    if (fd_ < 0) size_ = 0;
    mapping_.Prefault(0, size_, /*in_huge_pages=*/false);
  }
  while (size_ < bytes && !stop.stop_requested()) {
    TP_RETURN_IF_ERROR(check_room());
    const int64_t step = std::min(kGrowingStep, bytes - size_);
    TP_RETURN_IF_ERROR(TakePages(step));
    size_ += step;
  }
  return absl::OkStatus();
}

absl::Status SnapshotBuffer::TakePages(int64_t count) {
  if (fd_ < 0) {
    return ParallelFor(count / kHugePage, kTouchers, [&, page = getpagesize()](size_t index, int) {
      const auto pages = mapping_.bytes().subspan(size_ + (index * kHugePage), kHugePage);
      for (size_t at = 0; at < pages.size(); at += page) pages[at] = {};
      return absl::OkStatus();
    });
  }
  if (TEMP_FAILURE_RETRY(fallocate(fd_, 0, size_, count)) != 0)
    return absl::ErrnoToStatus(errno, "cannot make memory for snapshots");
  mapping_.Prefault(size_, count, /*in_huge_pages=*/true);
  return absl::OkStatus();
}

absl::Status SnapshotBuffer::Pin(const std::shared_ptr<DeviceCopier>& copier,
                                 const std::stop_token& stop) {
  if (copier_ == nullptr) copier_ = copier;
  while (pinned_.back() < size_ && !stop.stop_requested()) {
    const int64_t count = std::min(kStretch, size_ - pinned_.back());
    TP_RETURN_IF_ERROR(copier_->Pin(bytes().subspan(pinned_.back(), count)));
    pinned_.push_back(pinned_.back() + count);
  }
  return absl::OkStatus();
}

int64_t SnapshotBuffer::EndOfStretch(int64_t at) const {
  return *std::ranges::upper_bound(pinned_, at);
}

void SnapshotBuffer::Unmap() {
  bool is_idle = true;
  for (; pinned_.size() > 1; pinned_.pop_back()) {
    const int64_t begin = pinned_[pinned_.size() - 2];
    is_idle = is_idle && copier_->Unpin(bytes().subspan(begin, pinned_.back() - begin));
  }
  if (!is_idle) {
    // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): it stays until the process ends.
    [[maybe_unused]] const Mapping* abandoned = new Mapping(std::move(mapping_));
  }
  mapping_ = Mapping();
}

}  // namespace tiepoint
