#ifndef TIEPOINT_CLIENT_INFO_H_
#define TIEPOINT_CLIENT_INFO_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "tiepoint/shard/dtype.h"
#include "tiepoint/shard/piece.h"

namespace tiepoint {

struct TieGroup {
  std::string part;
  std::vector<std::string> names;  // the kept name first
};

struct TensorName {
  std::string part;
  std::string name;

  friend bool operator==(const TensorName&, const TensorName&) = default;
};

// Where the time of one save went.
struct Timings {
  absl::Duration blocked;     // this rank's caller, in Save or SaveAsync
  absl::Duration waiting;     // from the first rank's arrival to the last one's
  absl::Duration writing;     // from then until all bytes were durable
  absl::Duration committing;  // and pruning
  int64_t bytes = 0;
  int writers = 0;
};

// The summary of a checkpoint.
struct Info {
  std::string name;
  std::string path;  // its absolute folder on the host that holds the store, or its s3:// address
  std::string id;    // unique to the save that made it
  int64_t sequence = 0;
  absl::Time time;
  std::optional<int64_t> step;
  std::map<std::string, double> metrics;
  int world_size = 0;
  int64_t size = 0;                // bytes in all files but the manifest
  std::vector<std::string> parts;  // the further models
  std::vector<TieGroup> ties;
  bool pinned = false;
  // Set, in a listing, if a file is missing or has the wrong length, or if the manifest cannot be
  // read. In that last case, only name, path and pinned hold.
  std::string damage;
  // The run did not commit it under this name: it was copied, renamed or linked here. Such a
  // checkpoint is never pruned, except by the mirror that made it.
  bool copied = false;
  // A keeper committed it from a snapshot, after its job had ended.
  bool rescued = false;
  // The models' parameters that hold a NaN. Nothing if the save did not look, as in release 1.
  std::optional<std::vector<TensorName>> nan;
  // Only in what a save returns.
  std::optional<Timings> timings;
  // The parameters and optimizer tensors that have a NaN, and the parameters that have an infinity,
  // where the last sound commit had none. With any, no job resumes from it unless it is named.
  std::vector<TensorName> diverged;
  // It was committed after the target of a rollback, and before that rollback.
  bool abandoned = false;
  // It is still in the memory of an earlier job's keepers, which are committing it. Until they
  // have, nothing lies at `path`, and it has no sequence.
  bool in_memory = false;
  // Its optimizer state and plain values have been removed.
  bool stripped = false;
  // Of an average: the names of the checkpoints that it is the mean of, the oldest first.
  std::vector<std::string> averaged;
};

// Says which checkpoint is meant. It converts from a name, which may be "latest", and from an Info,
// which means that very commit and never a later one of the same name.
struct CheckpointRef {
  // NOLINTBEGIN(google-explicit-constructor): callers pass names and Infos as they are.
  CheckpointRef(const char* name) : name(name) {}
  CheckpointRef(std::string_view name) : name(name) {}
  CheckpointRef(std::string name, std::string id = "") : name(std::move(name)), id(std::move(id)) {}
  CheckpointRef(const Info& info) : name(info.name), id(info.id) {}
  // NOLINTEND(google-explicit-constructor)

  std::string name;
  std::string id;
};

struct FileInfo {
  std::string path;  // within the checkpoint
  int64_t size = 0;
  uint64_t checksum = 0;  // CRC-64/NVME
};

// One name in a checkpoint. An alias in a tie has an entry like any other name.
//
// The name and the shape are those that the tensor had in memory. If the files hold it cut up or
// rearranged, `offset` is -1 and `file` holds its first element. Unless it is then whole stored
// tensors end to end, `checksum` is made from theirs, and equal ones still mean equal bytes.
struct TensorInfo {
  std::string part;
  std::string name;
  DType dtype = DType::kF32;
  Shape shape;
  std::string kept_name;  // of its tie; its own name if it is in none
  std::string file;       // that holds the bytes
  int64_t offset = 0;     // of the bytes in that file
  int64_t size = 0;
  uint64_t checksum = 0;  // CRC-64/NVME of the bytes
  // The ranks' copies differed. These are the lowest rank's bytes, and the others' are stored too.
  bool differs = false;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_INFO_H_
