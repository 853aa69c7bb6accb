#ifndef TIEPOINT_CLIENT_LOAD_TENSOR_SOURCE_H_
#define TIEPOINT_CLIENT_LOAD_TENSOR_SOURCE_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/load/read_ring.h"
#include "shard/value/stored_values.h"
#include "store/format/name_table.h"
#include "store/format/verify.h"
#include "tiepoint/client/info.h"
#include "tiepoint/client/options.h"
#include "tiepoint/v1/manifest.pb.h"

namespace tiepoint {

struct Match;

// The other ranks that are loading, perhaps the same bytes.
struct Company {
  bool exists = false;
  ReadRing* ring = nullptr;  // if set, it was made for NeedsInCommon
};

// What a load reads from. It offers tensors by name, and fills a rank's pieces with checked bytes.
// A stored checkpoint is one, and a load asks nothing about files. Threads may share it.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  virtual const Info& info() const = 0;
  // For errors, such as "checkpoint '/run/step-1'".
  virtual const std::string& label() const = 0;
  // The names that it offers, which are those that the saved tensors had in memory.
  virtual const NameTable& table() const = 0;
  // The names that assemblies are made of.
  virtual const NameTable& stored_table() const = 0;
  virtual const StoredValues& values() const = 0;

  virtual absl::StatusOr<Value> ReadPerRank(const Value::Path& path, const Value::Key& key,
                                            const WaitOptions& wait) const = 0;
  // What other ranks of the host are likely to read too. No needs unless a ring is worth making.
  virtual ChunkNeeds NeedsInCommon(const Match& match) const = 0;
  // Reads what `match` wants into its memory, and zeroes the padding.
  virtual absl::Status Fill(const Match& match, Company company, const WaitOptions& wait,
                            const ProgressFn& progress) const = 0;

  // The position in table(), or -1.
  int Find(std::string_view part, std::string_view name) const {
    return FindName(table(), part, name);
  }
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_LOAD_TENSOR_SOURCE_H_
