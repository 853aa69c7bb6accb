#include "server/access.h"

#include <cstddef>
#include <string>

#include "absl/strings/str_cat.h"
#include "rpc/wire.h"

namespace tiepoint {

absl::Status CheckToken(const ServerOptions& options, const grpc::ServerContextBase& context) {
  if (options.token.empty()) return absl::OkStatus();
  const auto header = context.client_metadata().find({kTokenHeader.data(), kTokenHeader.size()});
  if (header == context.client_metadata().end()) {
    return absl::UnauthenticatedError("the server needs a token; set TIEPOINT_TOKEN");
  }
  // The time that this takes says nothing of how much was right.
  const std::string expected = absl::StrCat(kTokenPrefix, options.token);
  size_t difference = expected.size() ^ header->second.size();
  for (size_t i = 0; i < header->second.size(); ++i) {
    difference |=
        static_cast<unsigned char>(header->second.data()[i] ^ expected[i % expected.size()]);
  }
  return difference == 0 ? absl::OkStatus() : absl::UnauthenticatedError("the token is wrong");
}

}  // namespace tiepoint
