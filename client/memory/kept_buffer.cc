#include "client/memory/kept_buffer.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "client/memory/keeper_calls.h"
#include "rpc/shared_memory.h"
#include "shard/geometry/checksum.h"
#include "tiepoint/v1/offer.grpc.pb.h"

namespace tiepoint {

using Stub = v1::OfferService::Stub;

absl::Status SnapshotLost(const absl::Status& cause) {
  if (cause.ok()) return cause;
  return absl::DataLossError(
      absl::StrCat("the last snapshot cannot be read from memory: ", cause.message()));
}

absl::StatusOr<KeptBuffer> KeptBuffer::Open(const Connection& keeper, uint64_t snapshot, int rank,
                                            Transport transport, absl::Duration limit) {
  KeptBuffer buffer;
  buffer.keeper_ = keeper;
  buffer.limit_ = limit;
  buffer.request_.set_snapshot(snapshot);
  buffer.request_.set_rank(rank);
  grpc::ClientContext context;
  auto answer = CallKeeper(keeper, context, &Stub::OpenBuffer, buffer.request_, limit);
  TP_RETURN_IF_ERROR(SnapshotLost(answer.status()));
  const v1::OpenBufferResponse& opened = buffer.opened_ = *std::move(answer);
  if (opened.block_size() <= 0 || opened.size() > opened.checksums_size() * opened.block_size())
    return SnapshotLost(absl::InternalError("its checksums do not fit it"));
  if (transport == Transport::kGrpc) return buffer;
  auto mapped = MapSharedMemory(opened.socket(), opened.secret(), /*prefault=*/false);
  if (mapped.ok() && std::ssize(mapped->bytes()) >= opened.size())
    buffer.mapping_ = *std::move(mapped);
  return buffer;
}

absl::Status KeptBuffer::Read(ByteRange blocks, std::span<std::byte> scratch,
                              absl::FunctionRef<absl::Status(const std::byte*)> use) const {
  if (blocks.begin < 0 || blocks.empty() || blocks.end > size())
    return SnapshotLost(absl::InternalError("a piece lies outside its buffer"));
  if (scratch.empty()) {
    const std::span<const std::byte> bytes = mapping_.bytes().subspan(blocks.begin, blocks.size());
    // The check comes last, since a keeper that is done turns its pages into zeros.
    TP_RETURN_IF_ERROR(use(bytes.data()));
    return Check(blocks.begin, bytes);
  }
  scratch = scratch.first(blocks.size());
  TP_RETURN_IF_ERROR(Fetch(blocks.begin, scratch));
  TP_RETURN_IF_ERROR(Check(blocks.begin, scratch));
  return use(scratch.data());
}

absl::Status KeptBuffer::Fetch(int64_t offset, std::span<std::byte> out) const {
  if (is_mapped()) {
    std::memcpy(out.data(), &mapping_.bytes()[offset], out.size());
    return absl::OkStatus();
  }
  v1::BufferRequest request = request_;
  request.set_offset(offset);
  request.set_length(std::ssize(out));
  grpc::ClientContext context;
  const auto answer = CallKeeper(keeper_, context, &Stub::ReadBuffer, request, limit_);
  TP_RETURN_IF_ERROR(SnapshotLost(answer.status()));
  // A short answer fails its check.
  CopyCord(answer->data(), out);
  return absl::OkStatus();
}

absl::Status KeptBuffer::Check(int64_t offset, std::span<const std::byte> bytes) const {
  for (int64_t at = 0; at < std::ssize(bytes); at += block_size()) {
    const auto block = bytes.subspan(at, std::min(block_size(), std::ssize(bytes) - at));
    if (Checksum(block) == opened_.checksums(static_cast<int>((offset + at) / block_size())))
      continue;
    return SnapshotLost(
        absl::DataLossError(absl::StrCat("what ", keeper_.peer(), " has of rank ", request_.rank(),
                                         " fails its checksum from byte ", offset + at)));
  }
  return absl::OkStatus();
}

}  // namespace tiepoint
