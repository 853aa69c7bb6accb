#ifndef TIEPOINT_RPC_PROTOCOL_H_
#define TIEPOINT_RPC_PROTOCOL_H_

#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace tiepoint {

// Ranks, coordinators, writers and keepers work together only if they have the same number. Raise
// it with any change to what they say to each other. The stored format has a version of its own.
inline constexpr int kProtocol = 9;

// kUnimplemented, naming both versions, unless `theirs` is ours. `peer` and `self` name the ends.
inline absl::Status CheckProtocol(int theirs, std::string_view peer, std::string_view self) {
  if (theirs == kProtocol) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrCat(
      peer, " speaks protocol ", theirs < 3 ? "2 or older" : absl::StrCat(theirs), " and ", self,
      " speaks protocol ", kProtocol, "; run the same release of Tiepoint on both"));
}

}  // namespace tiepoint

#endif  // TIEPOINT_RPC_PROTOCOL_H_
