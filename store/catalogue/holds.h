#ifndef TIEPOINT_STORE_CATALOGUE_HOLDS_H_
#define TIEPOINT_STORE_CATALOGUE_HOLDS_H_

#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "store/catalogue/catalogue.h"

namespace tiepoint {

// The leases by which readers keep checkpoints from being pruned. A function that takes one returns
// null if none can be written, as on a read-only mount.

// Holds the checkpoint with this id. The caller must then see that it is still there. If
// `stored_name` is a link, the lease is taken in the run that it leads to.
std::unique_ptr<Lease> Hold(const Catalogue& run, std::string_view id,
                            std::string_view stored_name = {});
inline std::unique_ptr<Lease> Hold(const Catalogue& run, const Listed& checkpoint) {
  return Hold(run, checkpoint.manifest().id(), checkpoint.summary.stored_name());
}
// For a follower: holds the first `count` commits on the line with a sequence above `after`, those
// that are yet to come too. To move on, take the next lease before the last is given up.
std::unique_ptr<Lease> HoldAfter(const Catalogue& run, int64_t after, int count);

// For a holder that cannot do without the lease, and must tell it from others'. `holder` is a
// random id.
absl::StatusOr<std::unique_ptr<Lease>> HoldAs(const Catalogue& run, std::string_view id,
                                              std::string_view holder);

// Whether anybody but `holder` holds it, under its id or an earlier one. Also removes the leases of
// dead readers.
absl::StatusOr<bool> IsHeld(const Catalogue& run, const v1::Manifest& manifest,
                            std::string_view holder = {});

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_CATALOGUE_HOLDS_H_
