#include "client/load/host_ring.h"

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"

namespace tiepoint {

absl::Status HostRing::Join(LoadPeers& peers, ChunkNeeds needs) {
  const int64_t size = ReadRing::MemoryFor(needs);
  const std::string self = absl::StrCat(peers.rank());
  TP_ASSIGN_OR_RETURN(const std::string lowest, peers.HearOnHost("find who reads beside", self));
  if (lowest == self && peers.may_share_memory()) server_ = FdServer::Open().value_or(nullptr);
  if (server_ != nullptr)
    made_ = SharedMemory::Create(*server_, size, SharedMemory::Pages::kKeptWhileMapped)
                .value_or(nullptr);
  TP_ASSIGN_OR_RETURN(
      const std::string offer,
      peers.HearOnHost(
          "share memory for",
          made_ == nullptr ? "" : absl::StrCat(made_->socket_name(), " ", made_->secret())));
  if (made_ == nullptr && !offer.empty() && !needs.needs.empty() && peers.may_share_memory()) {
    const std::pair<std::string_view, std::string_view> words = absl::StrSplit(offer, ' ');
    mapped_ = MapSharedMemory(words.first, words.second).value_or(Mapping());
  }
  const std::span<std::byte> memory = made_ == nullptr ? mapped_.bytes() : made_->bytes();
  if (std::ssize(memory) == size && !needs.needs.empty()) ring_.emplace(memory, std::move(needs));
  return peers.Agree("begin reading", absl::OkStatus(), "").status();
}

}  // namespace tiepoint
