#include "keeper/offer/scan.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/status_macros.h"
#include "client/session/collective_call.h"
#include "shard/geometry/checksum.h"
#include "shard/geometry/slice_copy.h"

namespace tiepoint {

absl::StatusOr<Scanned> Scanned::Of(int rank, const SnapshotImage& image) {
  TP_ASSIGN_OR_RETURN(PreparedSave save, image.ToSave());
  const std::vector<Fragment>& fragments = save.declaration.fragments;
  Scanned scanned;
  v1::ScanResponse::Rank& summary = scanned.summary;
  summary.set_rank(rank);
  for (const Fragment& fragment : fragments) {
    summary.add_offsets(fragment.view.memory.address - image.bytes.data());
    summary.add_digests(0);
  }
  std::vector<int> order(fragments.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int number) { return summary.offsets(number); });

  // Block by block, so that the bytes come from memory only once.
  const auto checksum_up_to = [&](int64_t end) {
    for (int64_t at = std::ssize(scanned.blocks) * kScannedBlock; at < end; at += kScannedBlock) {
      scanned.blocks.push_back(
          Checksum(image.bytes.subspan(at, std::min(kScannedBlock, std::ssize(image.bytes) - at))));
    }
  };
  NanFinder nans;
  SparseDigest digest;
  for (const int number : order) {
    const Fragment& fragment = fragments[number];
    const int64_t offset = summary.offsets(number);
    for (int64_t at = 0, size = fragment.in_tensor.bytes(); at < size; at += kScannedBlock) {
      const auto bytes = image.bytes.subspan(offset + at, std::min(kScannedBlock, size - at));
      checksum_up_to(offset + at + std::ssize(bytes));
      DigestPacked(fragment.in_tensor, at, bytes, digest);
      nans.Look(fragment, bytes);
    }
    summary.set_digests(number, digest.Finish(fragment.tensor_bytes));
    digest.Reset();
  }
  checksum_up_to(std::ssize(image.bytes));
  *summary.mutable_nan() = NanReportOf(save.declaration, nans);
  summary.set_layout(std::move(save.declaration.layout));
  summary.set_values(std::move(save.declaration.values));
  return scanned;
}

}  // namespace tiepoint
