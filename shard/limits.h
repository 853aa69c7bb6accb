#ifndef TIEPOINT_SHARD_LIMITS_H_
#define TIEPOINT_SHARD_LIMITS_H_

#include <cstdint>

namespace tiepoint {

// Limits on input. docs/reference/guarantees.md repeats them for users.
inline constexpr int kMaxWorldSize = 1 << 20;
inline constexpr int kMaxAxes = 32;
// Coverage costs 2^n for a box that ends inside the tensor on n axes.
inline constexpr int kMaxCutAxes = 10;
// Leaves room to count in bits, and to add offsets, without overflow.
inline constexpr int64_t kMaxElements = int64_t{1} << 50;
inline constexpr int kMaxTensorNameBytes = 4096;
inline constexpr int kMaxValueDepth = 64;
inline constexpr int kMaxMetrics = 1024;
// The keys and values of one model's metadata.
inline constexpr int64_t kMaxMetadataBytes = 16 << 20;
// Of the parameters that hold a NaN, a checkpoint names this many.
inline constexpr int kMaxNanNames = 10'000;
// One rank's layout and plain values together.
inline constexpr int64_t kMaxDeclarationBytes = 256 << 20;
// Tensors and tied names in one rank's layout, or nodes and keys in its plain values.
inline constexpr int64_t kMaxDeclarationItems = 1 << 21;
inline constexpr int64_t kMaxPiecesOfRank = 1 << 21;
// Of all ranks together.
inline constexpr int64_t kMaxGatheredBytes = 32 << 20;
inline constexpr int64_t kMaxJobDeclarationBytes = int64_t{16} << 30;
inline constexpr int64_t kMaxTensors = 1 << 22;
inline constexpr int64_t kMaxPieces = 1 << 27;

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_LIMITS_H_
