#include "snapshot/custody.h"

#include <unistd.h>

#include <span>
#include <stop_token>
#include <thread>

#include "absl/strings/str_cat.h"
#include "base/posix.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace tiepoint {
namespace {

class PrivateCustody final : public Custody {
 public:
  absl::Status Prepare(int64_t bytes) override {
    // Touching it would only bring the kernel to kill a process.
    const int64_t page = getpagesize();
    if (bytes < 0 || bytes / page > sysconf(_SC_PHYS_PAGES)) {
      return absl::ResourceExhaustedError(absl::StrCat("a snapshot of ", FormatBytes(bytes),
                                                       " does not fit in this host's memory"));
    }
    TP_ASSIGN_OR_RETURN(const std::span<std::byte> all, RoomFor(bytes));
    toucher_ = std::jthread([room = all.first(bytes), page](const std::stop_token& stop) {
      for (size_t at = 0; at < room.size() && !stop.stop_requested(); at += page) room[at] = {};
    });
    return absl::OkStatus();
  }

  absl::Status Begin(const State& /*state*/, PreparedSave& save, Use use, Packer& packer,
                     const WaitOptions& /*wait*/) override {
    if (use == Use::kRescue) {
      return absl::FailedPreconditionError(
          "a snapshot needs the option `rescue`, without which nobody would commit it");
    }
    return packer.Pack(save.declaration.fragments, /*owned_too=*/false,
                       [&](int64_t size) { return RoomFor(size); });
  }

 private:
  absl::StatusOr<std::span<std::byte>> RoomFor(int64_t bytes) {
    toucher_ = {};
    if (bytes > std::ssize(buffer_.bytes())) {
      buffer_ = Mapping();
      // Pages cost nothing until they are touched, so there is room for a state that grows a
      // little.
      TP_ASSIGN_OR_RETURN(buffer_, Mapping::Create(bytes + (bytes / 8)));
    }
    return buffer_.bytes();
  }

  Mapping buffer_;
  std::jthread toucher_;  // after the buffer, so that it ends first
};

}  // namespace

std::unique_ptr<Custody> MakePrivateCustody() { return std::make_unique<PrivateCustody>(); }

}  // namespace tiepoint
