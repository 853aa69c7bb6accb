#include "client/memory/kept_bytes.h"

#include <algorithm>
#include <atomic>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/status_macros.h"
#include "client/load/block_reader.h"
#include "client/memory/keeper_calls.h"
#include "shard/geometry/device_memory.h"
#include "shard/geometry/slice_copy.h"
#include "shard/plan/assembly.h"

namespace tiepoint {
namespace {

// Enough under way to fill a link.
constexpr ReadPace kRemotePace{Caching::kDirect, 8, 1 << 20};

absl::Status Malformed() { return SnapshotLost(absl::InternalError("its directory is malformed")); }

Box BoxOf(const v1::Directory::Region& region) {
  const auto middle = region.box().begin() + (region.box_size() / 2);
  return {{region.box().begin(), middle}, {middle, region.box().end()}};
}

// The tensor as made of its regions, each of which is named by its position.
absl::StatusOr<std::shared_ptr<const Assembly>> AssemblyOf(const v1::Directory::Tensor& tensor) {
  v1::Assembly assembly;
  *assembly.mutable_shape() = tensor.shape();
  for (const v1::Directory::Region& region : tensor.regions()) {
    const Box box = BoxOf(region);
    v1::AssemblyBlock& block = *assembly.add_blocks();
    block.set_source(absl::StrCat(assembly.blocks_size() - 1));
    block.mutable_source_shape()->Assign(box.size.begin(), box.size.end());
    block.mutable_offset()->Assign(box.offset.begin(), box.offset.end());
    block.mutable_source_offset()->Resize(static_cast<int>(box.size.size()), 0);
    for (int64_t axis = 0; axis < std::ssize(box.size); ++axis) {
      if (box.size[axis] == 1) continue;
      for (const int64_t number : {box.size[axis], axis, int64_t{1}, axis, int64_t{1}})
        block.add_axes(number);
    }
  }
  return Assembly::Of(assembly);
}

using Buffers = absl::flat_hash_map<int, const KeptBuffer*>;

absl::Status Read(std::span<const Want> wants, const Buffers& buffers, bool are_mapped,
                  std::atomic<int64_t>& done, const std::function<absl::Status()>& poll) {
  if (wants.empty()) return absl::OkStatus();
  const ReadPace pace = are_mapped ? ReadPace::Cached() : kRemotePace;
  const int64_t block_size = buffers.begin()->second->block_size();
  const int64_t read_size = std::max<int64_t>(pace.read_size / block_size, 1) * block_size;
  const std::vector<PlannedRead> reads = PlanReads(wants, block_size, read_size);
  Mapping own_scratch;
  TP_ASSIGN_OR_RETURN(const auto scratch,
                      ReadBuffersFor(wants, pace.workers * read_size, own_scratch));
  // Mapped bytes are used where they lie. Only a device needs them copied to a buffer first.
  const bool in_place = are_mapped && !own_scratch.bytes().empty();
  std::vector<SliceCopier> copiers(pace.workers);
  const auto read_one = [&](size_t index, int worker) {
    const PlannedRead& read = reads[index];
    const KeptBuffer& buffer = *buffers.at(read.file);
    const ByteRange blocks{read.range.begin, std::min(read.range.end, buffer.size())};
    const auto scatter = [&](const std::byte* bytes) -> absl::Status {
      for (const Want* want : read.wants) {
        const ByteRange part{blocks.begin - want->tensor_offset, blocks.end - want->tensor_offset};
        TP_RETURN_IF_ERROR(copiers[worker].Import(*want->fragment, part, bytes));
        done += want->fragment->in_tensor.Packed(part).size();
      }
      return absl::OkStatus();
    };
    return buffer.Read(blocks, scratch.subspan(worker * read_size, in_place ? 0 : read_size),
                       scatter);
  };
  return ParallelFor(reads.size(), pace.workers, read_one, poll);
}

}  // namespace

KeptBytes::KeptBytes(v1::Directory directory, int rank, Transport transport, absl::Duration limit)
    : directory_(std::move(directory)), rank_(rank), transport_(transport), limit_(limit) {
  for (const v1::Directory::Tensor& tensor : directory_.tensors())
    by_place_[{tensor.file(), tensor.offset()}] = &tensor;
  for (const v1::Keeper& keeper : directory_.keepers()) {
    for (const int kept : keeper.ranks()) keeper_of_[kept] = &keeper;
  }
}

void KeptBytes::Add(Fragment fragment, const v1::Directory::Region& region, Restated& out) const {
  // Read a replica on this host if there is one. Otherwise spread the readers over the replicas.
  const int count = region.ranks_size();
  int chosen = rank_ % count;
  for (int step = 0; step < count; ++step) {
    const auto keeper = keeper_of_.find(region.ranks((rank_ + step) % count));
    if (keeper == keeper_of_.end() || keeper->second->host() != HostId()) continue;
    chosen = (rank_ + step) % count;
    break;
  }
  out.wants.push_back({&out.fragments.emplace_back(std::move(fragment)), region.ranks(chosen),
                       region.offsets(chosen)});
}

absl::Status KeptBytes::Restate(const Want& want, Restated& out) const {
  const auto found = by_place_.find(std::pair(want.file, want.tensor_offset));
  if (found == by_place_.end()) return Malformed();
  const v1::Directory::Tensor& tensor = *found->second;
  for (const v1::Directory::Region& region : tensor.regions()) {
    if (region.ranks().empty() || region.ranks_size() != region.offsets_size()) return Malformed();
    if (BoxOf(region) != want.fragment->box) continue;
    Add(want.fragment->Alone(), region, out);
    return absl::OkStatus();
  }
  TP_ASSIGN_OR_RETURN(const auto assembly, AssemblyOf(tensor));
  TP_ASSIGN_OR_RETURN(const DType unit, ParseDType(tensor.unit()));
  TP_ASSIGN_OR_RETURN(auto by_block, assembly->Cut(unit, {*want.fragment}));
  for (size_t b = 0; b < by_block.size(); ++b) {
    int region = 0;
    if (!absl::SimpleAtoi(assembly->blocks()[b].source, &region)) return Malformed();
    for (Fragment& fragment : by_block[b]) Add(std::move(fragment), tensor.regions(region), out);
  }
  return absl::OkStatus();
}

absl::StatusOr<const KeptBuffer*> KeptBytes::BufferOf(int rank) const {
  const absl::MutexLock lock(mutex_);
  if (const auto found = buffers_.find(rank); found != buffers_.end()) return &found->second;
  if (!keeper_of_.contains(rank)) return Malformed();
  const v1::Keeper* keeper = keeper_of_.at(rank);
  if (!connections_.contains(keeper)) {
    const absl::StatusOr<Connection> connection = ConnectToKeeper(*keeper);
    TP_RETURN_IF_ERROR(SnapshotLost(connection.status()));
    connections_[keeper] = *connection;
  }
  TP_ASSIGN_OR_RETURN(
      KeptBuffer buffer,
      KeptBuffer::Open(connections_[keeper], directory_.snapshot(), rank, transport_, limit_));
  return &buffers_.emplace(rank, std::move(buffer)).first->second;
}

absl::Status KeptBytes::Fill(std::span<const Want> wants, const ProgressFn& progress) const {
  Restated restated;
  for (const Want& want : wants) TP_RETURN_IF_ERROR(Restate(want, restated));
  Buffers buffers;
  std::vector<Want> mapped;
  std::vector<Want> remote;
  int64_t total = 0;
  for (const Want& want : restated.wants) {
    TP_ASSIGN_OR_RETURN(const KeptBuffer* buffer, BufferOf(want.file));
    if (want.tensor_offset > buffer->size() - want.fragment->tensor_bytes) return Malformed();
    buffers[want.file] = buffer;
    (buffer->is_mapped() ? mapped : remote).push_back(want);
    total += want.fragment->in_tensor.bytes();
  }
  std::atomic<int64_t> done = 0;
  const auto poll = [&] { return progress(done, total); };
  TP_RETURN_IF_ERROR(Read(mapped, buffers, /*are_mapped=*/true, done, poll));
  return Read(remote, buffers, /*are_mapped=*/false, done, poll);
}

}  // namespace tiepoint
