#include "snapshot/snapshot_memory.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/available_memory.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace tiepoint {
namespace {

constexpr uint64_t kTaken = uint64_t{1} << 63;
constexpr absl::Duration kLongestCopy = absl::Seconds(5);

absl::Status Failed() { return absl::ErrnoToStatus(errno, "cannot make memory for snapshots"); }

absl::Status Taken() {
  return absl::AbortedError(
      "a rank has died or left the job, and the keepers are committing its last snapshot");
}

int64_t SizeOf(const Descriptor& fd) {
  struct stat status{};
  return fstat(fd.get(), &status) == 0 ? status.st_size : 0;
}

}  // namespace

// A rank may be killed between any two stores, so each change ends with one atomic store.
struct SnapshotMemory::Page {
  struct Saves {
    int32_t size;
    std::array<char, 1020> bytes;
  };

  // The number of the whole snapshot in each buffer, or 0. The keeper adds kTaken.
  std::array<std::atomic<uint64_t>, kBuffers> states;
  std::array<ByteRange, kBuffers> records;
  // Only a hint, which a copy that fails leaves set.
  std::atomic<bool> is_copying;
  // How often the notes have been written. saves[notes % 2] is the valid copy.
  std::atomic<uint64_t> notes;
  std::array<Saves, 2> saves;
};

SnapshotMemory::Page& SnapshotMemory::page() const {
  return *reinterpret_cast<Page*>(page_.bytes().data());
}

absl::StatusOr<std::unique_ptr<SnapshotMemory>> SnapshotMemory::Create() {
  std::unique_ptr<SnapshotMemory> memory(new SnapshotMemory);
  memory->page_fd_ = MakeMemoryFile("tiepoint-snapshots");
  // This kind of lock belongs to the process alone, and goes with it.
  struct flock lock{.l_type = F_WRLCK};
  const int fd = memory->page_fd_.get();
  if (fd < 0 || TEMP_FAILURE_RETRY(fallocate(fd, 0, 0, sizeof(Page))) != 0 ||
      fcntl(fd, F_SETLK, &lock) != 0) {
    return Failed();
  }
  TP_ASSIGN_OR_RETURN(memory->page_, Mapping::Create(sizeof(Page), fd));
  for (Buffer& buffer : memory->buffers_) {
    buffer.fd = MakeMemoryFile("tiepoint-snapshot");
    if (!buffer.fd.valid()) return Failed();
    buffer.written = std::make_unique<SnapshotBuffer>(buffer.fd.get());
  }
  return memory;
}

std::vector<int> SnapshotMemory::descriptors() const {
  return {page_fd_.get(), buffers_[0].fd.get(), buffers_[1].fd.get()};
}

absl::Status SnapshotMemory::CheckRoomFor(Need need) const {
  int64_t missing = need.parity;
  for (const Buffer& buffer : std::span(buffers_).first(need.buffers))
    missing += std::max<int64_t>(need.bytes - buffer.written->size(), 0);
  const int64_t available = AvailableMemory();
  if (missing <= available) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "a rescue needs two snapshots of ", FormatBytes(need.bytes), " in memory for this rank",
      need.parity > 0 ? absl::StrCat(" and ", FormatBytes(need.parity), " for its host's parity")
                      : "",
      ", which is ", FormatBytes(missing), " more, but this host or container has only ",
      FormatBytes(available), " left; give the job more memory, or leave rescue off"));
}

absl::Status SnapshotMemory::Reserve(Need need, int in_use, const std::stop_token& stop) {
  for (int number = 0; number < need.buffers; ++number) {
    if (number == in_use) continue;
    TP_RETURN_IF_ERROR(
        buffers_[number].written->Grow(need.bytes, [&] { return CheckRoomFor(need); }, stop));
  }
  return absl::OkStatus();
}

absl::Status SnapshotMemory::Pin(const std::shared_ptr<DeviceCopier>& copier,
                                 const std::stop_token& stop) {
  for (const Buffer& buffer : buffers_) TP_RETURN_IF_ERROR(buffer.written->Pin(copier, stop));
  return absl::OkStatus();
}

absl::StatusOr<SnapshotBuffer*> SnapshotMemory::Invalidate(int buffer) {
  uint64_t state = page().states[buffer] & ~kTaken;
  if (!page().states[buffer].compare_exchange_strong(state, 0)) return Taken();
  page().is_copying = true;
  return buffers_[buffer].written.get();
}

absl::Status SnapshotMemory::Publish(int buffer, uint64_t number, ByteRange record) {
  page().records[buffer] = record;
  uint64_t invalid = 0;
  const bool is_published = page().states[buffer].compare_exchange_strong(invalid, number);
  page().is_copying = false;
  return is_published ? absl::OkStatus() : Taken();
}

void SnapshotMemory::Drop(int buffer) {
  uint64_t state = page().states[buffer] & ~kTaken;
  page().states[buffer].compare_exchange_strong(state, 0);
}

void SnapshotMemory::Note(const v1::SavesSoFar& saves) {
  // A name has at most 255 bytes, and an attempt's id fewer.
  Page::Saves& next = page().saves[(page().notes + 1) % 2];
  next.size =
      static_cast<int32_t>(saves.SerializeAsString().copy(next.bytes.data(), next.bytes.size()));
  ++page().notes;
}

absl::StatusOr<std::unique_ptr<SnapshotMemory>> SnapshotMemory::Adopt(
    std::vector<Descriptor> descriptors) {
  if (descriptors.size() != 1 + kBuffers || std::cmp_less(SizeOf(descriptors[0]), sizeof(Page)))
    return absl::InvalidArgumentError("the rank has not sent its memory");
  std::unique_ptr<SnapshotMemory> memory(new SnapshotMemory);
  memory->page_fd_ = std::move(descriptors[0]);
  for (int i = 0; i < kBuffers; ++i) memory->buffers_[i].fd = std::move(descriptors[1 + i]);
  TP_ASSIGN_OR_RETURN(memory->page_, Mapping::Create(sizeof(Page), memory->page_fd_.get()));
  return memory;
}

bool SnapshotMemory::RankLives() const {
  struct flock lock{.l_type = F_WRLCK};
  // Unlike F_GETLK, this also sees the lock of a rank in the keeper's own process.
  return fcntl(page_fd_.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

std::array<uint64_t, SnapshotMemory::kBuffers> SnapshotMemory::TakeBuffers() {
  // The rank that died may have finished the snapshot that this one is still copying.
  for (const absl::Time end = absl::Now() + kLongestCopy;
       page().is_copying && RankLives() && absl::Now() < end;) {
    absl::SleepFor(absl::Milliseconds(1));
  }
  std::array<uint64_t, kBuffers> numbers{};
  for (int i = 0; i < kBuffers; ++i) numbers[i] = page().states[i].fetch_or(kTaken) & ~kTaken;
  return numbers;
}

v1::SavesSoFar SnapshotMemory::Saves() const {
  for (v1::SavesSoFar saves;;) {
    const uint64_t notes = page().notes;
    const Page::Saves copy = page().saves[notes % 2];
    // A rank that lives may have written meanwhile. Adding 0 keeps this look after the copy.
    if (notes != page().notes.fetch_add(0)) continue;
    if (std::cmp_greater(copy.size, copy.bytes.size()) ||
        !saves.ParseFromArray(copy.bytes.data(), copy.size))
      saves.Clear();
    return saves;
  }
}

std::array<uint64_t, SnapshotMemory::kBuffers> SnapshotMemory::Held() const {
  // Adding 0 keeps this look after the reads that it vouches for.
  return {page().states[0].fetch_add(0) & ~kTaken, page().states[1].fetch_add(0) & ~kTaken};
}

absl::StatusOr<SnapshotImage> SnapshotMemory::Read(uint64_t number) {
  const int buffer = Held()[0] == number ? 0 : 1;
  const auto gone = [] { return absl::NotFoundError("a rank no longer has the snapshot"); };
  if (number == 0 || Held()[buffer] != number) return gone();
  const ByteRange record = page().records[buffer];
  const absl::MutexLock lock(mutex_);
  std::shared_ptr<const SnapshotImage::Pages>& pages = mapped_[buffer];
  const Descriptor& fd = buffers_[buffer].fd;
  if (pages == nullptr || std::ssize(pages->mapping.bytes()) < record.end) {
    TP_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Create(SizeOf(fd), fd.get()));
    pages = std::make_shared<SnapshotImage::Pages>(Descriptor(fcntl(fd.get(), F_DUPFD_CLOEXEC, 0)),
                                                   std::move(mapping));
  }
  absl::StatusOr<SnapshotImage> image = SnapshotImage::Of(pages, record);
  if (Held()[buffer] != number) return gone();
  return image;
}

void SnapshotMemory::FreeAllBut(std::span<const uint64_t> numbers) {
  // A rank that lives may be saving from them, and would save zeros.
  if (RankLives()) return;
  for (int i = 0; i < kBuffers; ++i) {
    if (Held()[i] != 0 && std::ranges::count(numbers, Held()[i]) > 0) continue;
    page().states[i] = kTaken;
    const Descriptor& fd = buffers_[i].fd;
    fallocate(fd.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, SizeOf(fd));
  }
}

}  // namespace tiepoint
