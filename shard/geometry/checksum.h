#ifndef TIEPOINT_SHARD_GEOMETRY_CHECKSUM_H_
#define TIEPOINT_SHARD_GEOMETRY_CHECKSUM_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace tiepoint {

// Every checksum is a CRC-64/NVME: as fast in hardware as CRC-32C, wide enough to stand in for
// comparing two copies, and one that S3 can check as well.
inline constexpr std::string_view kChecksumAlgorithm = "CRC-64/NVME";

// The checksum of whatever `previous` covers, followed by `bytes`.
uint64_t Checksum(std::span<const std::byte> bytes, uint64_t previous = 0);
inline uint64_t Checksum(std::string_view bytes) {
  return Checksum(std::as_bytes(std::span(bytes)));
}

// The checksum of two byte strings one after the other.
uint64_t JoinChecksums(uint64_t first, uint64_t second, int64_t second_length);

// 16 lower-case hex digits.
std::string FormatChecksum(uint64_t checksum);

// A digest is the linear part of a checksum: zeros have the digest 0, and XORing two strings of one
// length XORs their digests. So each rank can digest just its own bytes of a range, wherever they
// lie in it, and the XOR over the ranks is the digest of the range, however it was sharded.
uint64_t DigestOfChecksum(uint64_t checksum, int64_t length);

// Digests a range of which only some bytes are present; the others count as zeros.
class SparseDigest {
 public:
  // Positions must not go backwards.
  void Add(int64_t position, std::span<const std::byte> bytes);

  // The digest of the range that ends at `end`. Where it begins makes no difference.
  uint64_t Finish(int64_t end) const;

  void Reset() { state_ = 0; }

 private:
  void Skip(int64_t gap);

  uint64_t state_ = 0;
  int64_t position_ = 0;
  // A column shard skips the same gap after every row. A gap that comes twice gets a table, with
  // what each hex digit of the state turns into.
  int64_t last_gap_ = 0;
  int64_t table_gap_ = 0;
  std::array<std::array<uint64_t, 16>, 16> table_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_GEOMETRY_CHECKSUM_H_
