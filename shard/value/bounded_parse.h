#ifndef TIEPOINT_SHARD_VALUE_BOUNDED_PARSE_H_
#define TIEPOINT_SHARD_VALUE_BOUNDED_PARSE_H_

#include <string_view>

#include "absl/status/status.h"
#include "google/protobuf/message.h"

namespace tiepoint {

// Parses a rank's layout or values. Two bytes can turn into a hundred, so it first counts what they
// hold: kResourceExhausted past kMaxDeclarationItems. kInvalidArgument if they are malformed.
absl::Status ParseDeclared(std::string_view bytes, google::protobuf::Message& message);

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_VALUE_BOUNDED_PARSE_H_
