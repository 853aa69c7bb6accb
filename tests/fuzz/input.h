#ifndef TIEPOINT_TESTS_FUZZ_INPUT_H_
#define TIEPOINT_TESTS_FUZZ_INPUT_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "base/text.h"
#include "store/storage.h"

// Each target defines this, and libFuzzer calls it.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace tiepoint::fuzz {

// Divides an input into several.
inline constexpr std::string_view kSeparator = "<->";

inline std::string_view AsText(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

// Whatever the input, a refusal must be fit for a terminal.
inline bool Accepted(const absl::Status& status) {
  CHECK(IsUtf8(status.message()) && std::ranges::none_of(status.message(), absl::ascii_iscntrl))
      << Printable(status.message());
  return status.ok();
}

// These bytes, and then zeros up to the size.
class MemoryFile : public ReadableFile {
 public:
  MemoryFile(std::string_view bytes, int64_t size) : bytes_(bytes), size_(size) {}

  int64_t size() const override { return size_; }

  absl::Status ReadAt(int64_t offset, std::span<std::byte> out) const override {
    CHECK_GE(offset, 0);
    if (std::ssize(out) > size_ - offset) return absl::DataLossError("it ends early");
    std::ranges::fill(out, std::byte{0});
    if (offset < std::ssize(bytes_)) {
      bytes_.copy(reinterpret_cast<char*>(out.data()), out.size(), offset);
    }
    return absl::OkStatus();
  }

 private:
  const std::string bytes_;
  const int64_t size_;
};

}  // namespace tiepoint::fuzz

#endif  // TIEPOINT_TESTS_FUZZ_INPUT_H_
