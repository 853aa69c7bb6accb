#ifndef TIEPOINT_KEEPER_PARITY_EXPOSURE_H_
#define TIEPOINT_KEEPER_PARITY_EXPOSURE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "keeper/peers/holdings.h"
#include "tiepoint/v1/parity.pb.h"

namespace tiepoint {

// What would be lost with a host. That is all of its snapshots but the parameters and optimizer
// state of which a framework keeps a replica on another host. Copies that nobody has declared may
// be shards, and buffers often differ, so both are exposed.

absl::StatusOr<v1::DescribeResponse> CandidatesOf(const Holdings::Images& images);
// For each host, those of its candidates that another host has too.
std::vector<v1::DescribeResponse> FindReplicated(std::span<const v1::DescribeResponse> by_host);

// The exposed bytes of one host's snapshot, end to end. It points into the ranks' buffers, and is
// immutable.
class ExposedBytes {
 public:
  // `replicated` has the fragments to leave out, by rank.
  ExposedBytes(const Holdings::Images& images, const std::map<int, std::set<int>>& replicated);

  const v1::Exposed& sections() const { return sections_; }
  // The exposed bytes in `range`. The piece is shorter where they end before the range does.
  v1::Piece Read(ByteRange range) const;

 private:
  struct Stretch {
    std::span<const std::byte> bytes;
    std::shared_ptr<const void> owner;
  };

  void AddRank(const SnapshotImage& image, const std::set<int>& replicated,
               v1::Exposed::Section& section);
  void Append(std::span<const std::byte> bytes, std::shared_ptr<const void> owner);

  std::map<int64_t, Stretch> stretches_;  // by where they end
  int64_t size_ = 0;
  v1::Exposed sections_;
};

inline int64_t SizeOf(const v1::Exposed& exposed) {
  return exposed.sections().empty() ? 0 : exposed.sections().rbegin()->end();
}

}  // namespace tiepoint

#endif  // TIEPOINT_KEEPER_PARITY_EXPOSURE_H_
