#ifndef TIEPOINT_SHARD_PLAN_PART_ASSEMBLIES_H_
#define TIEPOINT_SHARD_PLAN_PART_ASSEMBLIES_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "shard/plan/assembly.h"
#include "tiepoint/shard/dtype.h"
#include "tiepoint/shard/piece.h"
#include "tiepoint/v1/assembly.pb.h"

namespace tiepoint {

// The assemblies of one part, as a save's ranks declare them or a checkpoint records them.
class PartAssemblies {
 public:
  struct Entry {
    std::shared_ptr<const Assembly> assembly;  // never null after Finish
    uint64_t checksum = 0;
  };
  // The dtype and the shape of the stored tensor of that name, if there is one.
  using FindStored = absl::FunctionRef<std::optional<std::pair<DType, Shape>>(std::string_view)>;

  // `message` may lack its blocks. With `checksum`, all that are given for a name must be equal.
  absl::Status Add(const v1::Assembly& message, std::optional<uint64_t> checksum = std::nullopt);

  // A layout error unless each assembly has been given whole, fits the stored tensors, and has a
  // name that loads offer for nothing else.
  absl::Status Finish(FindStored find);

  // The following need Finish.
  const std::map<std::string, Entry, std::less<>>& by_name() const { return by_name_; }
  bool IsSource(std::string_view stored_name) const { return sources_.contains(stored_name); }
  // The stored name of a tensor that is only renamed. Any other name is returned as it is.
  std::string_view StoredName(std::string_view name) const;
  // The first tensor that is made of this one, or else the name as it is.
  std::string_view NameInMemory(std::string_view stored_name) const;

 private:
  std::map<std::string, Entry, std::less<>> by_name_;
  // Each with its NameInMemory.
  absl::flat_hash_map<std::string, std::string> sources_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_PLAN_PART_ASSEMBLIES_H_
