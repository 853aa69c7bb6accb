#include "store/folder_lease.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <memory>
#include <string>
#include <thread>
#include <utility>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "store/posix.h"

namespace tiepoint {
namespace {

constexpr absl::Duration kRenewal = absl::Seconds(30);
// Far above the renewal, to allow for clocks that differ between hosts.
constexpr absl::Duration kExpiry = absl::Minutes(10);

class FolderLease : public Lease {
 public:
  FolderLease(Place place, Descriptor fd)
      : place_(std::move(place)), fd_(std::move(fd)), renewer_([this] {
          while (!released_.WaitForNotificationWithTimeout(kRenewal)) futimens(fd_.get(), nullptr);
        }) {}

  ~FolderLease() override {
    released_.Notify();
    renewer_.join();
    fd_.Close();
    place_.With(unlink);
  }

 private:
  Place place_;
  Descriptor fd_;
  absl::Notification released_;
  std::thread renewer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Lease>> TakeFolderLease(Place place) {
  Descriptor fd = place.Open(O_WRONLY | O_CREAT | O_EXCL);
  if (!fd.valid()) return place.Failed("create");
  // The id goes in only once the lock is held. Without either, the lease goes by its time alone.
  if (flock(fd.get(), LOCK_EX | LOCK_NB) == 0) {
    const std::string id = BootId();
    [[maybe_unused]] const ssize_t written = write(fd.get(), id.data(), id.size());
  }
  return std::make_unique<FolderLease>(std::move(place), std::move(fd));
}

absl::StatusOr<bool> IsFolderLeaseLive(const Place& place) {
  const Descriptor fd = place.Open(O_RDONLY | O_NONBLOCK);
  if (!fd.valid() && errno == ENOENT) return false;
  struct stat status{};
  if (!fd.valid() || fstat(fd.get(), &status) != 0) return place.Failed("examine");
  if (absl::Now() - absl::TimeFromTimespec(status.st_mtim) > kExpiry) return false;
  std::string id(64, '\0');
  const ssize_t length = read(fd.get(), id.data(), id.size());
  const bool same_kernel = length > 0 && id.substr(0, length) == BootId();
  return !same_kernel || flock(fd.get(), LOCK_SH | LOCK_NB) != 0;
}

}  // namespace tiepoint
