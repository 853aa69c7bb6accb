#ifndef TIEPOINT_SHARD_VALUE_VALUE_CODEC_H_
#define TIEPOINT_SHARD_VALUE_VALUE_CODEC_H_

#include <cstdint>
#include <map>

#include "absl/status/status.h"
#include "tiepoint/shard/value.h"
#include "tiepoint/v1/value.pb.h"

namespace tiepoint {

// From a Value to its protobuf form. StoredValues is the way back.
class ValueCodec {
 public:
  // Refuses a tree that nests too deep or has too many nodes, and names the place.
  static absl::Status Encode(const Value& value, v1::Value& out);

  // A digest of the leaves in which ranks must not differ, with their paths. It is the same on
  // every host, and whatever the order of the entries. Ranks that give different sets of such
  // leaves also get different digests.
  static uint64_t DigestOfCommon(const Value& value, uint64_t path = 0);

  static v1::Key EncodeKey(const Value::Key& key);
  static Value::Key DecodeKey(const v1::Key& key);

  // Returns `root` with the nodes at these paths, which must exist, replaced.
  static Value Replace(Value root, std::map<Value::Path, Value> replacements);

 private:
  static absl::Status Encode(const Value& value, Value::Path& path, v1::Value& out);
};

// The per-rank values in a tree, by path. The result points into `root`.
std::map<Value::Path, const Value*> FindPerRankValues(const Value& root);

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_VALUE_VALUE_CODEC_H_
