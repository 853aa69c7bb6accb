#include "keeper/parity/exposure.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "rpc/wire.h"
#include "shard/geometry/checksum.h"
#include "tiepoint/v1/layout.pb.h"

namespace tiepoint {

absl::StatusOr<v1::DescribeResponse> CandidatesOf(const Holdings::Images& images) {
  v1::DescribeResponse response;
  for (const auto& [rank, image] : images) {
    TP_ASSIGN_OR_RETURN(const PreparedSave save, image.ToSave());
    v1::Layout layout;
    if (!layout.ParseFromString(save.declaration.layout)) return absl::InternalError("no layout");
    int number = 0;
    for (const v1::PartLayout& part : layout.parts()) {
      for (const v1::TensorLayout& tensor : part.tensors()) {
        const bool is_declared =
            tensor.drift() == v1::TensorLayout::DRIFT_ALLOWED && !tensor.may_differ();
        for (const int end = number + tensor.box_count(); number < end; ++number) {
          const Fragment& fragment = save.declaration.fragments[number];
          if (!is_declared || fragment.parameter < 0) continue;
          v1::DescribeResponse::Candidate& candidate = *response.add_candidates();
          candidate.set_rank(rank);
          candidate.set_fragment(number);
          // If two keys are equal by chance, the rebuilt snapshot has a gap, and its rescue is
          // refused.
          candidate.set_key(Checksum(absl::StrCat(part.name(), "/", tensor.name(), "/",
                                                  absl::StrJoin(fragment.box.offset, ","), "/",
                                                  absl::StrJoin(fragment.box.size, ","))));
          candidate.set_replica_group(tensor.replica_group());
        }
      }
    }
  }
  return response;
}

std::vector<v1::DescribeResponse> FindReplicated(std::span<const v1::DescribeResponse> by_host) {
  struct Holders {
    int ranks = 0;
    int hosts = 0;
    size_t last_host = -1;
  };
  absl::flat_hash_map<uint64_t, Holders> by_key;
  for (size_t host = 0; host < by_host.size(); ++host) {
    for (const auto& candidate : by_host[host].candidates()) {
      Holders& holders = by_key[candidate.key()];
      ++holders.ranks;
      holders.hosts += std::exchange(holders.last_host, host) == host ? 0 : 1;
    }
  }
  std::vector<v1::DescribeResponse> replicated(by_host.size());
  for (size_t host = 0; host < by_host.size(); ++host) {
    for (const auto& candidate : by_host[host].candidates()) {
      const Holders& holders = by_key[candidate.key()];
      // If more ranks have it than one model wrapper keeps in step, they may be holding shards.
      const bool are_in_step =
          candidate.replica_group() == 0 || holders.ranks <= candidate.replica_group();
      if (holders.hosts > 1 && are_in_step) *replicated[host].add_candidates() = candidate;
    }
  }
  return replicated;
}

ExposedBytes::ExposedBytes(const Holdings::Images& images,
                           const std::map<int, std::set<int>>& replicated) {
  for (const auto& [rank, image] : images) {
    v1::Exposed::Section& section = *sections_.add_sections();
    section.set_rank(rank);
    AddRank(image, replicated.at(rank), section);
  }
}

void ExposedBytes::AddRank(const SnapshotImage& image, const std::set<int>& replicated,
                           v1::Exposed::Section& section) {
  section.set_begin(size_);
  v1::SnapshotRecord record = image.record;
  std::map<int64_t, int> by_offset;
  for (int number = 0; number < record.offsets_size(); ++number)
    by_offset[record.offsets(number)] = number;
  // Each fragment is taken with the padding up to the next, so that all stay aligned.
  for (auto one = by_offset.begin(); one != by_offset.end(); ++one) {
    const auto [offset, number] = *one;
    const auto next = std::next(one);
    const int64_t end = next == by_offset.end() ? std::ssize(image.bytes) : next->first;
    const bool is_exposed =
        !replicated.contains(number) && offset >= 0 && end <= std::ssize(image.bytes);
    record.set_offsets(number, is_exposed ? size_ - section.begin() : -1);
    if (is_exposed) Append(image.bytes.subspan(offset, end - offset), image.pages);
  }
  section.set_record_begin(size_);
  const auto text = std::make_shared<const std::string>(record.SerializeAsString());
  Append(std::as_bytes(std::span(*text)), text);
  section.set_end(size_);
}

void ExposedBytes::Append(std::span<const std::byte> bytes, std::shared_ptr<const void> owner) {
  if (const auto last = stretches_.find(size_);
      last != stretches_.end() && last->second.owner == owner &&
      std::to_address(last->second.bytes.end()) == bytes.data()) {
    size_ -= std::ssize(last->second.bytes);
    bytes = {last->second.bytes.data(), last->second.bytes.size() + bytes.size()};
    stretches_.erase(last);
  }
  size_ += std::ssize(bytes);
  stretches_.emplace(size_, Stretch{bytes, std::move(owner)});
}

v1::Piece ExposedBytes::Read(ByteRange range) const {
  absl::Cord data;
  uint64_t checksum = 0;
  for (auto one = stretches_.upper_bound(range.begin); one != stretches_.end() && !range.empty();
       ++one) {
    const auto& [end, stretch] = *one;
    const auto bytes =
        stretch.bytes.last(end - range.begin).first(std::min(end, range.end) - range.begin);
    checksum = Checksum(bytes, checksum);
    data.Append(LendBytes(bytes, stretch.owner));
    range.begin = end;
  }
  v1::Piece piece;
  piece.set_data(data);
  piece.set_checksum(checksum);
  return piece;
}

}  // namespace tiepoint
