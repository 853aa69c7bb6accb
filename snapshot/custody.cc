#include "snapshot/custody.h"

#include <stop_token>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/available_memory.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace tiepoint {
namespace {

class PrivateCustody final : public Custody {
 public:
  absl::Status Prepare(int64_t bytes, std::shared_ptr<DeviceCopier> copier) override {
    preparer_ = {};
    TP_RETURN_IF_ERROR(CheckRoomFor(bytes));
    // A failure in the background is ignored, as the next snapshot meets it again.
    preparer_ =
        std::jthread([this, bytes, copier = std::move(copier)](const std::stop_token& stop) {
          if (Grow(bytes, stop).ok() && copier != nullptr) buffer_.Pin(copier, stop).IgnoreError();
        });
    return absl::OkStatus();
  }

  absl::Status Begin(const State& /*state*/, PreparedSave& save, Use use, Packer& packer,
                     const WaitOptions& /*wait*/) override {
    if (use == Use::kRescue) {
      return absl::FailedPreconditionError(
          "a snapshot needs the option `rescue`, without which nobody would commit it");
    }
    preparer_ = {};
    return packer.Pack(save.declaration.fragments, /*owned_too=*/false,
                       [&](int64_t size) -> absl::StatusOr<SnapshotBuffer*> {
                         TP_RETURN_IF_ERROR(Grow(size, {}));
                         return &buffer_;
                       });
  }

 private:
  // Refuses what does not fit, since touching those pages would make the kernel kill a process.
  absl::Status CheckRoomFor(int64_t bytes) const {
    const int64_t available = AvailableMemory();
    if (bytes >= 0 && bytes - buffer_.size() <= available) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrCat(
        "a snapshot of ", FormatBytes(bytes),
        " does not fit in memory, as this host or container has only ", FormatBytes(available),
        " left; give the job more memory, or use a synchronous save"));
  }

  absl::Status Grow(int64_t bytes, const std::stop_token& stop) {
    return buffer_.Grow(bytes, [&] { return CheckRoomFor(bytes); }, stop);
  }

  SnapshotBuffer buffer_;
  std::jthread preparer_;  // after the buffer, so that it ends first
};

}  // namespace

std::unique_ptr<Custody> MakePrivateCustody() { return std::make_unique<PrivateCustody>(); }

}  // namespace tiepoint
