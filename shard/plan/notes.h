#ifndef TIEPOINT_SHARD_PLAN_NOTES_H_
#define TIEPOINT_SHARD_PLAN_NOTES_H_

#include "absl/status/status.h"
#include "tiepoint/shard/piece.h"
#include "tiepoint/shard/state.h"
#include "tiepoint/v1/notes.pb.h"

namespace tiepoint {

v1::ModelNotes ToProto(const ModelNotes& notes);

// Adds `given` to `notes`. It refuses another value for a key, and too much metadata.
absl::Status JoinNotes(const v1::ModelNotes& given, ModelNotes& notes);

// A level that a later release has added counts as the highest.
Tensor::NeedsFloat32 FromProto(v1::NeedsFloat32 level);

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_PLAN_NOTES_H_
