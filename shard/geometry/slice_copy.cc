#include "shard/geometry/slice_copy.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "base/status_macros.h"
#include "shard/geometry/uncached_copy.h"

namespace tiepoint {
namespace {

// Host memory is read once: the copy finds in the cache what the digest has just read.
constexpr int64_t kHostStep = 128 << 10;
// A call to a device has a high fixed cost.
constexpr int64_t kIndirectStep = ReadAhead::kLongestStep;

int64_t StepOf(const Fragment& fragment) {
  return fragment.view.memory.indirect == nullptr ? kHostStep : kIndirectStep;
}

}  // namespace

absl::Status SliceCopier::Export(const Fragment& fragment, ByteRange range, SparseDigest& digest,
                                 std::byte* image, NanFinder* nans) {
  const ByteRange packed = fragment.in_tensor.Packed(range);
  for (int64_t at = packed.begin; at < packed.end; at += StepOf(fragment)) {
    const ByteRange step{at, std::min(at + StepOf(fragment), packed.end)};
    TP_ASSIGN_OR_RETURN(const std::span<std::byte> bytes, Take(fragment, step));
    DigestPacked(fragment.in_tensor, at, bytes, digest);
    if (nans != nullptr) nans->Look(fragment, bytes);
    if (image != nullptr) ScatterPacked(fragment.in_tensor, at, bytes, image, range.begin);
  }
  return absl::OkStatus();
}

absl::Status SliceCopier::ExportPacked(const Fragment& fragment, ByteRange range,
                                       SparseDigest& digest, std::byte* out, NanFinder& nans) {
  const ByteRange packed = fragment.in_tensor.Packed(range);
  for (int64_t at = packed.begin; at < packed.end; at += StepOf(fragment)) {
    TP_ASSIGN_OR_RETURN(const std::span<std::byte> bytes,
                        Take(fragment, {at, std::min(at + StepOf(fragment), packed.end)}));
    DigestPacked(fragment.in_tensor, at, bytes, digest);
    nans.Look(fragment, bytes);
    std::memcpy(out + (at - packed.begin), bytes.data(), bytes.size());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::span<std::byte>> SliceCopier::Take(const Fragment& fragment, ByteRange step) {
  if (const std::span<std::byte> bytes = fragment.view.Direct(step); !bytes.empty()) return bytes;
  if (ReadAhead::Serves(fragment.view)) return read_ahead_.Take(fragment.view, step);
  const std::span<std::byte> bytes = Scratch(fragment, step.size());
  TP_RETURN_IF_ERROR(fragment.view.Gather(step.begin, bytes));
  return bytes;
}

void SliceCopier::Expect(const Fragment& fragment, ByteRange range) {
  if (!ReadAhead::Serves(fragment.view)) return;
  const ByteRange packed = fragment.in_tensor.Packed(range);
  for (int64_t at = packed.begin; at < packed.end; at += kIndirectStep) {
    read_ahead_.Expect(fragment.view, {at, std::min(at + kIndirectStep, packed.end)});
  }
}

absl::Status SliceCopier::Import(const Fragment& fragment, ByteRange range,
                                 const std::byte* image) {
  const ByteRange packed = fragment.in_tensor.Packed(range);
  if (packed.empty()) return absl::OkStatus();
  if (fragment.in_tensor.contiguous()) {
    const int64_t first = fragment.in_tensor.AddressOf(packed.begin) - range.begin;
    const std::span<const std::byte> from(image + first, packed.size());
    const std::span<std::byte> direct = fragment.view.Direct(packed);
    if (direct.empty()) return fragment.view.Scatter(packed.begin, from);
    CopyUncached(from, direct.data());
    return absl::OkStatus();
  }
  if (const std::span<std::byte> direct = fragment.view.Direct(packed); !direct.empty()) {
    UncachedGather gather(direct.data());
    fragment.in_tensor.ForEach(packed, [&](int64_t from, int64_t length) {
      gather.Append({image + (from - range.begin), static_cast<size_t>(length)});
    });
    return absl::OkStatus();
  }
  for (int64_t at = packed.begin; at < packed.end; at += StepOf(fragment)) {
    const ByteRange step{at, std::min(at + StepOf(fragment), packed.end)};
    const std::span<std::byte> bytes = Scratch(fragment, step.size());
    fragment.in_tensor.ForEach(step, [&, to = bytes.data()](int64_t from, int64_t length) mutable {
      std::memcpy(to, image + (from - range.begin), length);
      to += length;
    });
    TP_RETURN_IF_ERROR(fragment.view.Scatter(at, bytes));
  }
  return absl::OkStatus();
}

std::span<std::byte> SliceCopier::Scratch(const Fragment& fragment, int64_t wanted) {
  if (std::ssize(scratch_) < wanted) scratch_.resize(StepOf(fragment));
  return std::span(scratch_).first(wanted);
}

void DigestPacked(const Runs& in_tensor, int64_t begin, std::span<const std::byte> bytes,
                  SparseDigest& digest) {
  in_tensor.ForEach({begin, begin + std::ssize(bytes)}, [&](int64_t address, int64_t length) {
    digest.Add(address, bytes.first(length));
    bytes = bytes.subspan(length);
  });
}

void ScatterPacked(const Runs& in_tensor, int64_t begin, std::span<const std::byte> bytes,
                   std::byte* image, int64_t image_begin) {
  in_tensor.ForEach({begin, begin + std::ssize(bytes)},
                    [&, from = bytes.data()](int64_t address, int64_t length) mutable {
                      std::memcpy(image + (address - image_begin), from, length);
                      from += length;
                    });
}

}  // namespace tiepoint
