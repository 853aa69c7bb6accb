#ifndef TIEPOINT_CLIENT_CHECKPOINT_H_
#define TIEPOINT_CLIENT_CHECKPOINT_H_

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tiepoint/client/info.h"
#include "tiepoint/client/options.h"
#include "tiepoint/shard/state.h"
#include "tiepoint/shard/value.h"

namespace tiepoint {

class CheckpointReader;

// What a load found.
struct Loaded {
  Info info;
  // The saved plain values. A per-rank value that the destination named by its path holds this
  // rank's entry alone: the saved value, or the given one if its path is in `resized`. Any other
  // is as in Checkpoint::values().
  Value values;
  // Wanted by this rank and absent from the checkpoint. Their memory is left as it was.
  std::vector<TensorName> missing;
  // In a model that some rank loads, and wanted by no rank under any name of their tie.
  std::vector<TensorName> unexpected;
  // Names in the state part that no rank wants. Never an error.
  std::vector<std::string> unused_state;
  // Recorded ties of which this rank's destination holds several names apart. All were filled.
  std::vector<TieGroup> split_ties;
  // Per-rank values with OnResize::kKeep whose set of keys has changed.
  std::vector<Value::Path> resized;
};

// An open, committed checkpoint. It is not pruned until this object and its copies have been
// destroyed. Copies are cheap, and threads may share one.
//
// Every byte is checked before it is handed over. Damage gives kDataLoss, naming the file and the
// tensor. If the checkpoint is deleted or replaced meanwhile, reads give kNotFound.
class Checkpoint {
 public:
  explicit Checkpoint(std::shared_ptr<const CheckpointReader> reader)
      : reader_(std::move(reader)) {}

  const Info& info() const;
  const std::vector<FileInfo>& files() const;
  // Ordered by part, then name.
  const std::vector<TensorInfo>& tensors() const;
  // Null if there is no such name. Valid as long as any copy of this object.
  const TensorInfo* Find(std::string_view part, std::string_view name) const;

  // A model's notes. They are empty if the model has none, or if there is no such part.
  const ModelNotes& notes(std::string_view part) const;

  // The plain values: None or a dict. A per-rank value has an entry for each saved key, all None.
  // The first call decodes them.
  const Value& values() const;
  // What was saved under `key` for the per-rank value at `path`, or kNotFound.
  absl::StatusOr<Value> ReadPerRank(const Value::Path& path, const Value::Key& key) const;

  // The contents of an attached file, or kNotFound.
  absl::StatusOr<std::string> ReadFile(std::string_view path) const;

  // Fills the pieces of `destination`, in this process alone, and reads nothing else. A name that
  // is absent, or has another shape or dtype, gives a layout error before anything is changed.
  // Where the ranks' copies differed, this and Load give the lowest rank's.
  absl::Status Read(const State& destination, const WaitOptions& wait = {}) const;

  // Checkpointer::Load for a process that is alone, without a job or a server.
  absl::StatusOr<Loaded> Load(const State& destination, const LoadOptions& options = {}) const;

 private:
  friend class Checkpointer;
  friend class CheckpointReader;
  std::shared_ptr<const CheckpointReader> reader_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_CHECKPOINT_H_
