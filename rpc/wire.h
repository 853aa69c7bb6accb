#ifndef TIEPOINT_RPC_WIRE_H_
#define TIEPOINT_RPC_WIRE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"

namespace tiepoint {

// What both ends of a connection agree on.

// A window's payload and its digests, or a manifest, fit with room to spare.
inline constexpr int kMaxMessageBytes = 64 << 20;
inline constexpr int64_t kMaxReadBytes = 4 << 20;

// The header "authorization: Bearer TOKEN".
inline constexpr std::string_view kTokenHeader = "authorization";
inline constexpr std::string_view kTokenPrefix = "Bearer ";

// `given`, or if that is empty, TIEPOINT_TOKEN; empty if there is neither. kInvalidArgument if it
// could not be sent in a header.
absl::StatusOr<std::string> ChooseToken(std::string given);

// The contents of a file of secrets or certificates.
absl::StatusOr<std::string> ReadCredentials(const std::string& path);

// Bytes for a message, without a copy. `owner` is kept until gRPC is done with them.
absl::Cord LendBytes(std::span<const std::byte> bytes, std::shared_ptr<const void> owner);
// Fills `out` from the start of `bytes`, and with zeros where those end first.
void CopyCord(const absl::Cord& bytes, std::span<std::byte> out);

// HOST:PORT, with an IPv6 host in brackets.
struct Address {
  static absl::StatusOr<Address> Parse(std::string_view text);

  // Puts the brackets around an IPv6 address that has none.
  static std::string HostOf(std::string_view host);

  std::string ToString() const;
  bool IsLoopback() const;

  std::string host;
  int port = 0;
  bool tls = false;
};

}  // namespace tiepoint

#endif  // TIEPOINT_RPC_WIRE_H_
