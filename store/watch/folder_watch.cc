#include "store/watch/folder_watch.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <ctime>
#include <filesystem>
#include <ranges>
#include <string_view>
#include <utility>

#include "store/names.h"

namespace tiepoint {
namespace {

// The same for every folder, since runs share the watch of their parent. A daemon must not follow a
// link out of its root.
constexpr uint32_t kEvents =
    IN_CREATE | IN_DELETE | IN_MOVE | IN_MOVE_SELF | IN_DELETE_SELF | IN_ONLYDIR | IN_DONT_FOLLOW;
// Makes up for what no event tells: a move higher up, or an instance that has become free.
constexpr absl::Duration kRenewal = absl::Seconds(5);

}  // namespace

FolderWatch::FolderWatch(std::shared_ptr<const Storage> storage)
    : storage_(std::move(storage)), interrupts_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {}

FolderWatch::Runs FolderWatch::Wait(const Runs& runs, absl::Duration limit) {
  Runs news;
  if (!std::ranges::equal(runs, std::views::keys(ways_)) ||
      absl::FromChrono(Clock::now() - placed_) >= kRenewal) {
    Place(runs, news);
    if (!news.empty()) return news;
  }
  std::array<pollfd, 2> ready = {{{inotify_.get(), POLLIN}, {interrupts_.get(), POLLIN}}};
  const timespec timeout = absl::ToTimespec(std::clamp(limit, absl::ZeroDuration(), kRenewal));
  ppoll(ready.data(), ready.size(), &timeout, nullptr);
  if (ready[0].revents != 0 && ReadEvents(news)) Place(runs, news);
  if (eventfd_t count = 0; ready[1].revents != 0) eventfd_read(interrupts_.get(), &count);
  return news;
}

void FolderWatch::Interrupt() const { eventfd_write(interrupts_.get(), 1); }

void FolderWatch::Place(const Runs& runs, Runs& news) {
  placed_ = Clock::now();
  if (!inotify_.valid() && storage_->traits().is_file_system)
    inotify_ = Descriptor(inotify_init1(IN_NONBLOCK | IN_CLOEXEC));
  auto before = std::exchange(ways_, {});
  std::set<int> unused;
  for (const Step& step : std::views::join(std::views::values(before))) unused.insert(step.watch);
  for (const std::string& run : runs) {
    const std::vector<Step>& way = ways_[run] = WatchWayTo(run);
    if (way != before[run]) news.insert(run);
    for (const Step& step : way) unused.erase(step.watch);
  }
  for (const int watch : unused) inotify_rm_watch(inotify_.get(), watch);
}

std::vector<FolderWatch::Step> FolderWatch::WatchWayTo(const std::string& run) const {
  namespace fs = std::filesystem;
  std::vector<Step> way;
  if (!inotify_.valid()) return way;
  const auto watch = [&](const fs::path& folder) {
    return inotify_add_watch(inotify_.get(), folder.c_str(), kEvents);
  };
  const auto is_absent = [](int result) {
    return result < 0 && (errno == ENOENT || errno == ENOTDIR);
  };
  const fs::path leases = storage_->Locate(JoinPath(run, kLeaseFolder));
  fs::path folder = fs::path(storage_->Locate(run)).parent_path();
  while (folder.has_relative_path() && is_absent(watch(folder))) folder = folder.parent_path();
  // From the top, so that a folder is either found or announced by the one above it.
  for (const fs::path& next : leases.lexically_relative(folder) / "") {
    const int added = watch(folder);
    if (is_absent(added)) break;
    if (added >= 0) way.push_back({added, next});
    folder /= next;
  }
  return way;
}

bool FolderWatch::ReadEvents(Runs& news) const {
  alignas(inotify_event) std::array<char, 16 << 10> buffer;
  const ssize_t size = read(inotify_.get(), buffer.data(), buffer.size());
  bool has_moved = false;
  for (ssize_t at = 0; at < size;) {
    const auto& event = *reinterpret_cast<const inotify_event*>(&buffer[at]);
    at += static_cast<ssize_t>(sizeof(event) + event.len);
    // Without a name, it concerns the watched folder itself.
    const std::string_view name = event.len == 0 ? "" : event.name;
    has_moved |= name.empty() && (event.mask & IN_IGNORED) == 0;
    for (const auto& [run, way] : ways_) {
      if ((event.mask & IN_Q_OVERFLOW) != 0) news.insert(run);
      for (const Step& step : way) {
        if (step.watch != event.wd) continue;
        has_moved |= name == step.next;
        if (step.next.empty() && (event.mask & IN_DELETE) != 0) news.insert(run);
      }
    }
  }
  return has_moved;
}

}  // namespace tiepoint
