#include "keeper/parity/stripe.h"

#include <fcntl.h>
#include <isa-l/raid.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/available_memory.h"
#include "base/parallel.h"
#include "base/text.h"
#include "keeper/parity/exposure.h"
#include "shard/geometry/checksum.h"
#include "tiepoint/v1/parity.grpc.pb.h"

namespace tiepoint {
namespace {

using Stub = v1::ParityService::Stub;

constexpr int64_t kPiece = 1 << 20;
// ISA-L wants its buffers on boundaries of 32 bytes.
constexpr int64_t kAlignment = 4096;
// Enough under way to fill a link.
constexpr int kWorkers = 4;
constexpr Peers::Way kForPieces{absl::Seconds(30), /*is_bulky=*/true};

absl::Status Xor(std::vector<void*> sources, std::span<std::byte> out) {
  if (sources.size() == 1) {
    std::memcpy(out.data(), sources.front(), out.size());
    return absl::OkStatus();
  }
  sources.push_back(out.data());
  return xor_gen(static_cast<int>(sources.size()), static_cast<int>(out.size()), sources.data()) ==
                 0
             ? absl::OkStatus()
             : absl::InternalError("ISA-L has refused to compute a parity");
}

absl::Status Unpack(const v1::Piece& piece, std::span<std::byte> out) {
  CopyCord(piece.data(), out);
  if (piece.data().size() <= out.size() &&
      Checksum(out.first(piece.data().size())) == piece.checksum())
    return absl::OkStatus();
  return absl::DataLossError("a piece of a snapshot has changed on its way between two keepers");
}

absl::Status CheckRoomFor(std::string_view what, int64_t bytes, int64_t had) {
  const int64_t available = AvailableMemory();
  if (bytes - had <= available) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat(what, " takes ", FormatBytes(bytes), ", but a host or container has only ",
                   FormatBytes(available), " left; give the job more memory"));
}

}  // namespace

Stripe::Stripe(Peers& peers, v1::ProtectRequest request, std::shared_ptr<SnapshotBuffer> memory)
    : peers_(peers),
      request_(std::move(request)),
      memory_(std::move(memory)),
      self_(peers.self()),
      group_(Group::Of(self_, peers.count())) {
  const int64_t step = kAlignment * std::max(group_.chunks(), 1);
  for (const v1::Exposed& exposed : request_.group())
    chunk_size_ = std::max(chunk_size_, (SizeOf(exposed) + step - 1) / step * kAlignment);
}

int64_t Stripe::PieceSize(int64_t at) const { return std::min(kPiece, chunk_size_ - at); }

absl::StatusOr<uint64_t> Stripe::Fetch(int owner, int64_t at, std::span<std::byte> out) const {
  v1::PieceRequest request;
  request.set_snapshot(request_.snapshot());
  request.set_offset((group_.ChunkFor(self_, owner) * chunk_size_) + at);
  request.set_length(std::ssize(out));
  TP_ASSIGN_OR_RETURN(const v1::Piece piece, peers_.Ask(owner, &Stub::Read, request, kForPieces));
  TP_RETURN_IF_ERROR(Unpack(piece, out));
  return piece.checksum();
}

absl::Status Stripe::Compute() {
  if (request_.group_size() != group_.size || group_.size < 2 || chunk_size_ == 0)
    return absl::InvalidArgumentError("that is not this host's group");
  TP_RETURN_IF_ERROR(memory_->Grow(chunk_size_, [&] {
    return CheckRoomFor("the parity of a snapshot", chunk_size_, memory_->size());
  }));
  const int64_t pieces = (chunk_size_ + kPiece - 1) / kPiece;
  const std::vector<int> owners = group_.OthersThan(self_);
  for (const int owner : owners) checksums_[owner].resize(pieces);
  const auto workers = static_cast<int>(std::min<int64_t>(kWorkers, pieces));
  TP_ASSIGN_OR_RETURN(const Mapping scratch,
                      Mapping::Create(workers * std::ssize(owners) * PieceSize(0)));
  return ParallelFor(pieces, workers, [&](size_t piece, int worker) -> absl::Status {
    const int64_t at = static_cast<int64_t>(piece) * kPiece;
    std::vector<void*> sources(owners.size());
    for (size_t turn = 0; turn < owners.size(); ++turn) {
      // Staggered, so that the workers do not all ask the same host at once.
      const size_t index = (turn + piece) % owners.size();
      const auto bytes =
          scratch.bytes().subspan(((worker * owners.size()) + index) * PieceSize(0), PieceSize(at));
      TP_ASSIGN_OR_RETURN(checksums_.at(owners[index])[piece], Fetch(owners[index], at, bytes));
      sources[index] = bytes.data();
    }
    return Xor(sources, memory_->bytes().subspan(at, PieceSize(at)));
  });
}

absl::StatusOr<v1::Piece> Stripe::Rebuild(int lost_host, int64_t offset) const {
  const int64_t at = offset - (group_.ChunkFor(self_, lost_host) * chunk_size_);
  if (!checksums_.contains(lost_host) || at < 0 || at >= chunk_size_ || at % kPiece != 0)
    return absl::InvalidArgumentError("this host has no parity for that piece");
  const int64_t size = PieceSize(at);
  TP_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Create(group_.chunks() * size));
  const auto scratch = std::make_shared<const Mapping>(std::move(mapping));
  std::vector<void*> sources = {&memory_->bytes()[at]};
  for (const int owner : group_.OthersThan(self_)) {
    if (owner == lost_host) continue;
    const auto bytes = scratch->bytes().subspan(sources.size() * size, size);
    TP_RETURN_IF_ERROR(Fetch(owner, at, bytes).status());
    sources.push_back(bytes.data());
  }
  TP_RETURN_IF_ERROR(Xor(sources, scratch->bytes().first(size)));
  const int64_t exposed = SizeOf(request_.group(lost_host - group_.first));
  v1::Piece piece;
  piece.set_data(
      LendBytes(scratch->bytes().first(std::clamp<int64_t>(exposed - offset, 0, size)), scratch));
  // Give the checksum that the lost host gave, so that the receiver checks the whole rebuild.
  piece.set_checksum(checksums_.at(lost_host)[at / kPiece]);
  return piece;
}

absl::StatusOr<SnapshotImage> Stripe::RebuildRank(int lost_host, int rank,
                                                  const Peers::Poll& poll) const {
  if (!checksums_.contains(lost_host)) return absl::InvalidArgumentError("it is of another group");
  const auto& sections = request_.group(lost_host - group_.first).sections();
  const auto section = std::ranges::find(sections, rank, &v1::Exposed::Section::rank);
  if (section == sections.end()) return absl::NotFoundError("the lost host had no such rank");
  const ByteRange all{section->begin(), section->end()};
  TP_RETURN_IF_ERROR(CheckRoomFor("the snapshot of a lost rank", all.size(), 0));
  Descriptor fd = MakeMemoryFile("tiepoint-snapshot");
  if (!fd.valid() || TEMP_FAILURE_RETRY(fallocate(fd.get(), 0, 0, all.size())) != 0)
    return absl::ErrnoToStatus(errno, "cannot make memory for the snapshot of a lost rank");
  TP_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Create(all.size(), fd.get()));

  std::vector<int64_t> offsets;
  for (int64_t at = 0; at < chunk_size_; at += kPiece) {
    // Order the pieces so that all holders are asked at once.
    for (int64_t offset = at; offset < all.end; offset += chunk_size_) {
      if (offset + PieceSize(at) > all.begin) offsets.push_back(offset);
    }
  }
  const int workers = kWorkers * group_.chunks();
  TP_ASSIGN_OR_RETURN(const Mapping scratch, Mapping::Create(workers * kPiece));
  const auto rebuild = [&](size_t index, int worker) -> absl::Status {
    v1::PieceRequest request;
    request.set_snapshot(request_.snapshot());
    request.set_offset(offsets[index]);
    request.set_lost_host(lost_host);
    const int holder = group_.HolderOf(static_cast<int>(offsets[index] / chunk_size_), lost_host);
    TP_ASSIGN_OR_RETURN(const v1::Piece piece,
                        peers_.Ask(holder, &Stub::Rebuild, request, kForPieces));
    const auto bytes =
        scratch.bytes().subspan(worker * kPiece, PieceSize(offsets[index] % chunk_size_));
    TP_RETURN_IF_ERROR(Unpack(piece, bytes));
    const ByteRange own{std::max(offsets[index], all.begin),
                        std::min(offsets[index] + std::ssize(bytes), all.end)};
    std::memcpy(&mapping.bytes()[own.begin - all.begin], &bytes[own.begin - offsets[index]],
                own.size());
    return absl::OkStatus();
  };
  TP_RETURN_IF_ERROR(ParallelFor(offsets.size(), workers, rebuild, poll));
  return SnapshotImage::Of(
      std::make_shared<SnapshotImage::Pages>(std::move(fd), std::move(mapping)),
      {section->record_begin() - all.begin, all.size()});
}

}  // namespace tiepoint
