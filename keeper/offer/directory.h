#ifndef TIEPOINT_KEEPER_OFFER_DIRECTORY_H_
#define TIEPOINT_KEEPER_OFFER_DIRECTORY_H_

#include <span>

#include "absl/status/statusor.h"
#include "tiepoint/v1/offer.pb.h"

namespace tiepoint {

// Plans a snapshot as its rescue will, and so refuses what that would refuse. `ranks` are all of
// them, in order. It fills in the files and the tensors of `directory`, and returns the manifest,
// without what the coordinator adds.
absl::StatusOr<v1::Manifest> DescribeSnapshot(std::span<const v1::ScanResponse::Rank> ranks,
                                              const v1::Save& save, v1::Directory& directory);

}  // namespace tiepoint

#endif  // TIEPOINT_KEEPER_OFFER_DIRECTORY_H_
