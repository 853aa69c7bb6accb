#include "server/access.h"

#include <cstddef>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "rpc/wire.h"

namespace tiepoint {

namespace {

// The time that this takes says nothing of how much was right.
bool Carries(const grpc::string_ref& header, const std::string& token) {
  const std::string expected = absl::StrCat(kTokenPrefix, token);
  size_t difference = expected.size() ^ header.size();
  for (size_t i = 0; i < header.size(); ++i) {
    difference |= static_cast<unsigned char>(header.data()[i] ^ expected[i % expected.size()]);
  }
  return difference == 0 && !token.empty();
}

}  // namespace

absl::Status CheckAccess(const ServerOptions& options, const grpc::ServerContextBase& context,
                         Access needed) {
  if (options.token.empty() && options.read_only_token.empty()) return absl::OkStatus();
  const auto header = context.client_metadata().find({kTokenHeader.data(), kTokenHeader.size()});
  if (header == context.client_metadata().end()) {
    return absl::UnauthenticatedError("the server needs a token; set TIEPOINT_TOKEN");
  }
  if (Carries(header->second, options.token)) return absl::OkStatus();
  if (!Carries(header->second, options.read_only_token))
    return absl::UnauthenticatedError("the token is wrong");
  return needed == Access::kRead ? absl::OkStatus() : ReadOnlyError();
}

RetryLimit RetryLimitOf(const grpc::ServerContextBase& context) {
  // Early enough for the store's own words to reach the caller.
  return {.timeout = (absl::FromChrono(context.deadline()) - absl::Now()) * 0.9,
          .given_up = [&context] { return context.IsCancelled(); }};
}

absl::Status ReadOnlyError() { return absl::PermissionDeniedError("the token is read-only"); }

}  // namespace tiepoint
