#include "keeper/offer/offer_service.h"

#include <algorithm>
#include <vector>

#include "base/parallel.h"
#include "keeper/offer/directory.h"
#include "keeper/offer/scan.h"

namespace tiepoint {
namespace {

// The limit on the directory's size times the number of ranks. Each rank of the next job fetches
// the directory from one keeper, which has only seconds to serve them all.
constexpr size_t kMostToServe = size_t{4} << 30;

v1::Keeper ForReaders(v1::Keeper keeper) {
  keeper.clear_token();
  return keeper;
}

}  // namespace

absl::StatusOr<v1::Offer> OfferService::Make(uint64_t snapshot, const v1::Save& save,
                                             std::span<const int> hosts, absl::Duration limit,
                                             const Peers::Poll& poll) {
  v1::ScanRequest request;
  request.set_snapshot(snapshot);
  auto scans = peers_.AskEach(
      hosts, &v1::OfferService::Stub::Scan, [&](int) { return request; }, {limit, true}, poll);
  TP_RETURN_IF_ERROR(FailureAmong(scans));
  v1::Directory directory;
  directory.set_snapshot(snapshot);
  std::map<int, v1::ScanResponse::Rank> by_rank;
  for (size_t index = 0; index < hosts.size(); ++index) {
    v1::Keeper& keeper = *directory.add_keepers() = ForReaders(peers_.at(hosts[index]));
    keeper.clear_ranks();
    for (v1::ScanResponse::Rank& rank : *scans[index]->mutable_ranks()) {
      keeper.add_ranks(rank.rank());
      by_rank[rank.rank()] = std::move(rank);
    }
  }
  std::vector<v1::ScanResponse::Rank> ranks;
  for (auto& [number, rank] : by_rank) {
    if (number != std::ssize(ranks)) return absl::InternalError("no keeper has one of the ranks");
    ranks.push_back(std::move(rank));
  }
  v1::Offer offer;
  const auto describe = [&](size_t, int) -> absl::Status {
    TP_ASSIGN_OR_RETURN(*offer.mutable_checkpoint()->mutable_manifest(),
                        DescribeSnapshot(ranks, save, directory));
    return absl::OkStatus();
  };
  // On a thread, so that the other stand-ins hear of progress meanwhile.
  TP_RETURN_IF_ERROR(ParallelFor(1, 1, describe, poll));
  const absl::Cord serialised(directory.SerializeAsString());
  if (serialised.size() >= kMaxMessageBytes || serialised.size() * ranks.size() > kMostToServe)
    return absl::ResourceExhaustedError("the snapshot has too many pieces to be offered");
  *offer.mutable_keeper() = ForReaders(peers_.at(peers_.self()));
  const absl::MutexLock lock(mutex_);
  directories_[save.snapshot_id()].set_directory(serialised);
  return offer;
}

absl::StatusOr<v1::ScanResponse> OfferService::ScanAll(uint64_t snapshot) {
  TP_ASSIGN_OR_RETURN(const Holdings::Images by_rank, holdings_.Read(snapshot));
  const std::vector<std::pair<int, SnapshotImage>> images(by_rank.begin(), by_rank.end());
  std::vector<Scanned> scanned(images.size());
  const auto scan = [&](size_t index, int) -> absl::Status {
    TP_ASSIGN_OR_RETURN(scanned[index], Scanned::Of(images[index].first, images[index].second));
    return absl::OkStatus();
  };
  TP_RETURN_IF_ERROR(ParallelFor(images.size(), static_cast<int>(images.size()), scan));
  TP_RETURN_IF_ERROR(holdings_.CheckHeld(snapshot));

  v1::ScanResponse response;
  const absl::MutexLock lock(mutex_);
  if (fd_server_ == nullptr) {
    TP_ASSIGN_OR_RETURN(fd_server_, FdServer::Open());
  }
  for (size_t index = 0; index < images.size(); ++index) {
    const auto& [rank, image] = images[index];
    *response.add_ranks() = std::move(scanned[index].summary);
    const auto [entry, is_new] = buffers_.try_emplace({snapshot, rank}, image.pages);
    if (!is_new) continue;
    v1::OpenBufferResponse& opened = entry->second.opened;
    opened.set_size(std::ssize(image.bytes));
    opened.set_block_size(kScannedBlock);
    opened.mutable_checksums()->Assign(scanned[index].blocks.begin(), scanned[index].blocks.end());
    opened.set_socket(fd_server_->socket_name());
    opened.set_secret(fd_server_->Offer(image.pages->fd.get()));
  }
  return response;
}

absl::StatusOr<const OfferService::Buffer*> OfferService::Find(
    const v1::BufferRequest& request) const {
  const absl::MutexLock lock(mutex_);
  const auto found = buffers_.find({request.snapshot(), request.rank()});
  if (found == buffers_.end()) return absl::NotFoundError("the keeper has no such buffer");
  return &found->second;
}

grpc::Status OfferService::Scan(grpc::ServerContext* context, const v1::ScanRequest* request,
                                v1::ScanResponse* response) {
  return server_.Serve(context, Access::kWrite, response,
                       [&] { return ScanAll(request->snapshot()); });
}

grpc::Status OfferService::GetDirectory(grpc::ServerContext* context,
                                        const v1::DirectoryRequest* request,
                                        v1::DirectoryResponse* response) {
  return server_.Serve(context, Access::kRead, response,
                       [&]() -> absl::StatusOr<v1::DirectoryResponse> {
                         const absl::MutexLock lock(mutex_);
                         const auto found = directories_.find(request->snapshot_id());
                         if (found == directories_.end())
                           return absl::NotFoundError("the keeper has no such snapshot");
                         return found->second;
                       });
}

grpc::Status OfferService::OpenBuffer(grpc::ServerContext* context,
                                      const v1::BufferRequest* request,
                                      v1::OpenBufferResponse* response) {
  return server_.Serve(context, Access::kRead, response,
                       [&]() -> absl::StatusOr<v1::OpenBufferResponse> {
                         TP_ASSIGN_OR_RETURN(const Buffer* buffer, Find(*request));
                         return buffer->opened;
                       });
}

grpc::Status OfferService::ReadBuffer(grpc::ServerContext* context,
                                      const v1::BufferRequest* request,
                                      v1::ReadBufferResponse* response) {
  const auto read = [&]() -> absl::StatusOr<v1::ReadBufferResponse> {
    TP_ASSIGN_OR_RETURN(const Buffer* buffer, Find(*request));
    const int64_t length = request->length();
    if (length < 0 || length > kMaxReadBytes || request->offset() < 0 ||
        request->offset() > buffer->opened.size() - length) {
      return absl::InvalidArgumentError("that is not within the buffer");
    }
    v1::ReadBufferResponse bytes;
    bytes.set_data(LendBytes(buffer->pages->mapping.bytes().subspan(request->offset(), length),
                             buffer->pages));
    return bytes;
  };
  return server_.Serve(context, Access::kRead, response, read);
}

}  // namespace tiepoint
