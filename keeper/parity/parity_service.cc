#include "keeper/parity/parity_service.h"

#include <algorithm>

namespace tiepoint {

uint64_t ParityService::last_protected() const {
  const absl::MutexLock lock(mutex_);
  return last_protected_;
}

std::vector<uint64_t> ParityService::WithParity() const {
  std::vector<uint64_t> held = holdings_.Held();
  const absl::MutexLock lock(mutex_);
  std::erase_if(held, [&](uint64_t snapshot) ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !stripes_.contains(snapshot);
  });
  return held;
}

absl::StatusOr<std::shared_ptr<const Stripe>> ParityService::StripeOf(uint64_t snapshot) const {
  const absl::MutexLock lock(mutex_);
  const auto found = stripes_.find(snapshot);
  if (found == stripes_.end()) return absl::NotFoundError("a host has no parity of the snapshot");
  return found->second;
}

void ParityService::FreeAll() {
  const absl::MutexLock lock(mutex_);
  exposed_.clear();
  stripes_.clear();
  memories_.clear();
}

absl::StatusOr<v1::Exposed> ParityService::ExposeOwn(const v1::ExposeRequest& request) {
  TP_ASSIGN_OR_RETURN(const Holdings::Images images, holdings_.Read(request.snapshot()));
  const std::vector<uint64_t> held = holdings_.Held();
  std::map<int, uint64_t> layouts;
  for (const auto& [rank, image] : images) layouts[rank] = image.record.layout_id();
  const absl::MutexLock lock(mutex_);
  const auto is_gone = [&](const auto& entry) {
    return std::ranges::count(held, entry.first) == 0;
  };
  std::erase_if(exposed_, is_gone);
  std::erase_if(stripes_, is_gone);
  if (request.has_replicated()) {
    layouts_ = layouts;
    for (const auto& [rank, layout] : layouts) replicated_[rank].clear();
    for (const auto& candidate : request.replicated().candidates())
      replicated_[candidate.rank()].insert(candidate.fragment());
  }
  if (layouts != layouts_) return v1::Exposed();
  const auto bytes = std::make_shared<const ExposedBytes>(images, replicated_);
  exposed_[request.snapshot()] = bytes;
  return bytes->sections();
}

absl::StatusOr<v1::Done> ParityService::ComputeStripe(const v1::ProtectRequest& request) {
  const absl::MutexLock one_at_a_time(computing_);
  std::shared_ptr<SnapshotBuffer> memory;
  {
    const absl::MutexLock lock(mutex_);
    if (stripes_.contains(request.snapshot())) return v1::Done();
    const auto spare = std::ranges::find(memories_, 1, &std::shared_ptr<SnapshotBuffer>::use_count);
    memory = spare == memories_.end() ? memories_.emplace_back(std::make_shared<SnapshotBuffer>())
                                      : *spare;
  }
  const auto stripe = std::make_shared<Stripe>(peers_, request, std::move(memory));
  TP_RETURN_IF_ERROR(stripe->Compute());
  const absl::MutexLock lock(mutex_);
  stripes_[request.snapshot()] = stripe;
  return v1::Done();
}

grpc::Status ParityService::Describe(grpc::ServerContext* context,
                                     const v1::DescribeRequest* request,
                                     v1::DescribeResponse* response) {
  return server_.Serve(
      context, Access::kWrite, response, [&]() -> absl::StatusOr<v1::DescribeResponse> {
        TP_ASSIGN_OR_RETURN(const auto images, holdings_.Read(request->snapshot()));
        return CandidatesOf(images);
      });
}

grpc::Status ParityService::Expose(grpc::ServerContext* context, const v1::ExposeRequest* request,
                                   v1::Exposed* response) {
  return server_.Serve(context, Access::kWrite, response, [&] { return ExposeOwn(*request); });
}

grpc::Status ParityService::Protect(grpc::ServerContext* context, const v1::ProtectRequest* request,
                                    v1::Done* response) {
  return server_.Serve(context, Access::kWrite, response, [&] { return ComputeStripe(*request); });
}

grpc::Status ParityService::Settle(grpc::ServerContext* context,
                                   const v1::KeeperMessage::Protection* request,
                                   v1::Done* response) {
  return server_.Serve(context, Access::kWrite, response, [&]() -> absl::StatusOr<v1::Done> {
    if (!request->is_on()) FreeAll();
    if (request->is_on() && request->protected_snapshot() > 0) on_protected_();
    {
      const absl::MutexLock lock(mutex_);
      last_protected_ = request->protected_snapshot();
    }
    v1::KeeperMessage message;
    *message.mutable_protection() = *request;
    holdings_.TellRanks(message);
    return v1::Done();
  });
}

grpc::Status ParityService::Read(grpc::ServerContext* context, const v1::PieceRequest* request,
                                 v1::Piece* response) {
  return server_.Serve(context, Access::kWrite, response, [&]() -> absl::StatusOr<v1::Piece> {
    const int64_t offset = request->offset();
    if (offset < 0 || offset > int64_t{1} << 62 || request->length() > kMaxReadBytes)
      return absl::InvalidArgumentError("that is no piece");
    std::shared_ptr<const ExposedBytes> bytes;
    {
      const absl::MutexLock lock(mutex_);
      if (exposed_.contains(request->snapshot())) bytes = exposed_.at(request->snapshot());
    }
    if (bytes == nullptr) return absl::NotFoundError("the keeper has not exposed that snapshot");
    v1::Piece piece = bytes->Read({offset, offset + request->length()});
    // Check after the read, so that the piece's checksum is known to be of this snapshot. If the
    // rank writes over the bytes later, the piece fails that checksum.
    TP_RETURN_IF_ERROR(holdings_.CheckHeld(request->snapshot()));
    return piece;
  });
}

grpc::Status ParityService::Rebuild(grpc::ServerContext* context, const v1::PieceRequest* request,
                                    v1::Piece* response) {
  return server_.Serve(context, Access::kWrite, response, [&]() -> absl::StatusOr<v1::Piece> {
    TP_ASSIGN_OR_RETURN(const auto stripe, StripeOf(request->snapshot()));
    return stripe->Rebuild(request->lost_host(), request->offset());
  });
}

}  // namespace tiepoint
