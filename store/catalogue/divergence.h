#ifndef TIEPOINT_STORE_CATALOGUE_DIVERGENCE_H_
#define TIEPOINT_STORE_CATALOGUE_DIVERGENCE_H_

#include <string>

#include "absl/status/status.h"
#include "store/catalogue/catalogue.h"
#include "tiepoint/v1/manifest.pb.h"

namespace tiepoint {

// A commit has diverged if a parameter or an optimizer's tensor holds a NaN, or a parameter an
// infinity, where the last sound commit had none. So a deliberate -inf is sound.
//
// A first commit has nothing to be compared with. Its infinities are taken for deliberate. So are
// its NaNs, unless a trainer saved it, or it has a step and training state.

using NanNames = google::protobuf::RepeatedPtrField<v1::NanReport::Parameter>;

// Stores the verdict in a manifest that is about to be committed to `run`.
absl::Status JudgeDivergence(const Catalogue& run, v1::Manifest& manifest);

// The stored verdict. For a commit of release 2, which has none, it compares with `last_sound`,
// which may be null.
NanNames DivergedIn(const v1::Manifest& manifest, const v1::Manifest* last_sound);

// "'a', 'ema/b' and 3 more"
std::string FormatTensors(const NanNames& names);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_DIVERGENCE_H_
