#include "client/checkpoint_reader.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "shard/load_plan.h"
#include "shard/slice_copy.h"
#include "shard/status_macros.h"
#include "store/manifest.h"
#include "store/parallel.h"
#include "store/posix.h"

namespace tiepoint {
namespace {

constexpr int kWorkers = 4;
constexpr int64_t kReadSize = 2 << 20;
// Files are opened before they are read, so that pruning cannot take them away in mid-load. This
// many at a time stay well within the usual limit on descriptors.
constexpr size_t kOpenAtOnce = 128;

// Whether other ranks are likely to read the same blocks: they are if this one takes a whole
// tensor, or only some of each row.
Caching CachingOf(const PlannedRead& read, bool in_company) {
  int64_t shared = 0;
  for (const Want* want : read.wants) {
    const Runs& runs = want->fragment->in_tensor;
    if (runs.contiguous() && runs.bytes() < want->fragment->tensor_bytes) continue;
    const ByteRange extent = runs.Extent();
    shared += std::min(want->tensor_offset + extent.end, read.range.end) -
              std::max(want->tensor_offset + extent.begin, read.range.begin);
  }
  return in_company && 2 * shared > read.range.size() ? Caching::kCached : Caching::kDirect;
}

}  // namespace

Info ToInfo(const v1::Checkpoint& summary) {
  Info info{.name = summary.name(),
            .path = summary.path(),
            .pinned = summary.pinned(),
            .damage = summary.damage().message()};
  const v1::Manifest& manifest = summary.manifest();
  info.id = manifest.id();
  info.sequence = manifest.sequence();
  info.time = absl::FromUnixSeconds(manifest.time().seconds()) + absl::Nanoseconds(manifest.time().nanos());
  if (manifest.has_step()) info.step = manifest.step();
  info.metrics.insert(manifest.metrics().begin(), manifest.metrics().end());
  info.world_size = manifest.world_size();
  info.size = TotalSize(manifest);
  info.parts.assign(manifest.parts().begin(), manifest.parts().end());
  for (const v1::TieGroup& tie : manifest.ties()) {
    info.ties.push_back({tie.part(), {tie.names().begin(), tie.names().end()}});
  }
  return info;
}

absl::StatusOr<std::shared_ptr<const CheckpointReader>> CheckpointReader::Open(
    const v1::Checkpoint& summary, FileOpener opener) {
  TP_ASSIGN_OR_RETURN(StoredCheckpoint stored,
                      StoredCheckpoint::Open(std::move(opener), summary.path(), summary.manifest().id()));
  return std::make_shared<const CheckpointReader>(ToInfo(summary), std::move(stored));
}

CheckpointReader::CheckpointReader(Info info, StoredCheckpoint stored)
    : info_(std::move(info)), stored_(std::move(stored)) {
  for (const v1::StoredFile& file : stored_.manifest().files()) {
    files_.push_back({file.path(), file.size(), ChecksumOf(file)});
  }
  tensors_.reserve(stored_.table().size());
  for (const TableEntry& entry : stored_.table()) {
    tensors_.push_back({entry.part, entry.name, entry.dtype, entry.shape,
                        stored_.table()[entry.kept].name, files_[entry.file].path, entry.bytes.begin,
                        entry.bytes.size(), entry.checksum});
  }
}

absl::Status CheckpointReader::Fill(const Match& match, bool in_company,
                                    const ProgressFn& progress) const {
  const int64_t block_size = stored_.manifest().block_size();
  const int64_t read_size = std::max<int64_t>(kReadSize / block_size, 1) * block_size;
  std::vector<PlannedRead> reads = PlanReads(match.wants, block_size, read_size);
  int64_t total = 0;
  for (PlannedRead& read : reads) {
    read.range.end = std::min(read.range.end, files_[read.file].size);
    total += read.range.size();
  }
  TP_ASSIGN_OR_RETURN(const Mapping buffers, Mapping::Create(kWorkers * read_size));
  std::array<SliceCopier, kWorkers> copiers;
  std::atomic<int64_t> done = 0;

  for (size_t first = 0; first < reads.size();) {
    std::map<std::pair<int, Caching>, std::unique_ptr<ReadableFile>> open;
    std::vector<const ReadableFile*> sources;
    for (size_t i = first; i < reads.size() && open.size() < kOpenAtOnce; ++i) {
      const Caching caching = CachingOf(reads[i], in_company);
      std::unique_ptr<ReadableFile>& source = open[{reads[i].file, caching}];
      if (source == nullptr) {
        TP_ASSIGN_OR_RETURN(source, stored_.OpenFile(reads[i].file, caching));
      }
      sources.push_back(source.get());
    }
    const auto read_one = [&](size_t index, int worker) -> absl::Status {
      const PlannedRead& read = reads[first + index];
      const auto buffer = buffers.bytes().subspan(worker * read_size, read.range.size());
      TP_RETURN_IF_ERROR(stored_.ReadBlocks(read.file, *sources[index], read.range.begin, buffer));
      for (const Want* want : read.wants) {
        const ByteRange in_tensor{read.range.begin - want->tensor_offset,
                                  read.range.end - want->tensor_offset};
        TP_RETURN_IF_ERROR(copiers[worker].Import(*want->fragment, in_tensor, buffer.data()));
      }
      done += read.range.size();
      return absl::OkStatus();
    };
    TP_RETURN_IF_ERROR(ParallelFor(sources.size(), kWorkers, read_one, [&] { return progress(done, total); }));
    first += sources.size();
  }
  for (const View* padding : match.padding) TP_RETURN_IF_ERROR(padding->Zero());
  return absl::OkStatus();
}

}  // namespace tiepoint
