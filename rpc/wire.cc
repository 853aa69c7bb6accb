#include "rpc/wire.h"

#include <arpa/inet.h>
#include <netinet/in.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/posix.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace tiepoint {

absl::StatusOr<std::string> ChooseToken(std::string given) {
  if (const char* set = std::getenv("TIEPOINT_TOKEN"); given.empty() && set != nullptr) given = set;
  // A token that was read from a file ends in a newline.
  const std::string_view token = absl::StripAsciiWhitespace(given);
  // A blank token must not pass for none, which would leave a server without a token.
  if (token.empty() && !given.empty()) return absl::InvalidArgumentError("the token is blank");
  if (token.size() > 1024 || !std::ranges::all_of(token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(
        "the token must be at most 1024 printable ASCII characters, without spaces");
  }
  return std::string(token);
}

absl::StatusOr<std::string> ReadCredentials(const std::string& path) {
  constexpr uintmax_t kLongest = 16 << 20;
  std::error_code error;
  // file_size fails for what is not a regular file, such as a FIFO, on which a read would hang.
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error) return StorageError(error.value(), "open", path);
  if (size > kLongest) return StorageError(EFBIG, "read", path);
  std::string contents(size, '\0');
  if (!std::ifstream(path).read(contents.data(), std::ssize(contents)))
    return StorageError(errno, "read", path);
  return contents;
}

absl::Cord LendBytes(std::span<const std::byte> bytes, std::shared_ptr<const void> owner) {
  return absl::MakeCordFromExternal({reinterpret_cast<const char*>(bytes.data()), bytes.size()},
                                    [owner = std::move(owner)] {});
}

void CopyCord(const absl::Cord& bytes, std::span<std::byte> out) {
  for (const std::string_view chunk : bytes.Chunks())
    out = out.subspan(chunk.copy(reinterpret_cast<char*>(out.data()), out.size()));
  std::ranges::fill(out, std::byte{});
}

absl::StatusOr<Address> Address::Parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  Address address{std::string(text.substr(0, colon))};
  const bool bracketed = address.host.starts_with('[') && address.host.ends_with(']');
  const auto fits = [&](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(bracketed ? "[]:.%" : ".-_", c);
  };
  if (colon == std::string_view::npos || address.host.empty() ||
      !std::ranges::all_of(address.host, fits) ||
      !absl::SimpleAtoi(text.substr(colon + 1), &address.port) || address.port < 0 ||
      address.port > 65535) {
    return absl::InvalidArgumentError(absl::StrCat(Quote(text), " is not of the form HOST:PORT"));
  }
  return address;
}

std::string Address::HostOf(std::string_view host) {
  const bool is_bare = absl::StrContains(host, ':') && !host.starts_with('[');
  return is_bare ? absl::StrCat("[", host, "]") : std::string(host);
}

std::string Address::ToString() const { return absl::StrCat(host, ":", port); }

bool Address::IsLoopback() const {
  in_addr v4{};
  if (inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
  return host == "localhost" || host == "[::1]";
}

}  // namespace tiepoint
