#include "server/access.h"

#include <unistd.h>

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "rpc/wire.h"
#include "server/peer_user.h"

namespace tiepoint {

namespace {

// Compares in constant time, so that the time does not tell how much of a token was right.
bool Carries(const grpc::string_ref& header, const std::string& token) {
  const std::string expected = absl::StrCat(kTokenPrefix, token);
  size_t difference = expected.size() ^ header.size();
  for (size_t i = 0; i < header.size(); ++i) {
    difference |= static_cast<unsigned char>(header.data()[i] ^ expected[i % expected.size()]);
  }
  return difference == 0 && !token.empty();
}

bool HasToken(const ServerOptions& options) {
  return !options.token.empty() || !options.read_only_token.empty();
}

bool IsForOwnUser(const ServerOptions& options) {
  const bool checks_certificates = options.tls && !options.tls->client_ca.empty();
  return !HasToken(options) && !checks_certificates && !options.insecure;
}

absl::Status CheckUser(const ServerOptions& options, const grpc::ServerContextBase& context) {
  const absl::StatusOr<uid_t> user = UserOfPeer(context.peer(), options.listen);
  // If the caller has hung up, the kernel may have described the next connection from its port.
  if (context.IsCancelled()) return absl::CancelledError("the caller has gone");
  if (user.ok() && *user == geteuid()) return absl::OkStatus();
  return absl::UnauthenticatedError(
      absl::StrCat("the server has no token, so it admits only its own user (uid ", geteuid(),
                   "), and the caller ",
                   user.ok() ? absl::StrCat("has uid ", *user)
                             : absl::StrCat("is unknown, as ", user.status().message()),
                   "; give the server and its clients the same TIEPOINT_TOKEN"));
}

absl::Status CheckToken(const ServerOptions& options, const grpc::ServerContextBase& context,
                        Access needed) {
  const auto header = context.client_metadata().find({kTokenHeader.data(), kTokenHeader.size()});
  if (header == context.client_metadata().end()) {
    return absl::UnauthenticatedError("the server needs a token; set TIEPOINT_TOKEN");
  }
  if (Carries(header->second, options.token)) return absl::OkStatus();
  if (!Carries(header->second, options.read_only_token))
    return absl::UnauthenticatedError("the token is wrong");
  return needed == Access::kRead ? absl::OkStatus() : ReadOnlyError();
}

}  // namespace

absl::Status CheckListenAddress(const ServerOptions& options) {
  if (!IsForOwnUser(options) || options.listen.IsLoopback()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("anyone who reaches ", options.listen.ToString(),
                   " could read and delete checkpoints; give the server and its clients the same "
                   "TIEPOINT_TOKEN"));
}

absl::Status CheckAccess(const ServerOptions& options, const grpc::ServerContextBase& context,
                         Access needed) {
  if (HasToken(options)) return CheckToken(options, context, needed);
  return IsForOwnUser(options) ? CheckUser(options, context) : absl::OkStatus();
}

RetryLimit RetryLimitOf(const grpc::ServerContextBase& context) {
  // Give up a little before the deadline, so that the store's own error reaches the caller.
  return {.timeout = (absl::FromChrono(context.deadline()) - absl::Now()) * 0.9,
          .given_up = [&context] { return context.IsCancelled(); }};
}

absl::Status ReadOnlyError() { return absl::PermissionDeniedError("the token is read-only"); }

}  // namespace tiepoint
