#ifndef TIEPOINT_KEEPER_OFFER_SCAN_H_
#define TIEPOINT_KEEPER_OFFER_SCAN_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "snapshot/snapshot_image.h"
#include "tiepoint/v1/offer.pb.h"

namespace tiepoint {

inline constexpr int64_t kScannedBlock = 256 << 10;

// What one pass over a rank's snapshot finds.
struct Scanned {
  static absl::StatusOr<Scanned> Of(int rank, const SnapshotImage& image);

  v1::ScanResponse::Rank summary;
  std::vector<uint64_t> blocks;  // the checksums of its buffer
};

}  // namespace tiepoint

#endif  // TIEPOINT_KEEPER_OFFER_SCAN_H_
