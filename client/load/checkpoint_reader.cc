#include "client/load/checkpoint_reader.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/parallel.h"
#include "base/posix.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "shard/geometry/device_memory.h"
#include "shard/geometry/slice_copy.h"
#include "shard/plan/load_plan.h"
#include "store/format/manifest.h"
#include "store/open_storage.h"

namespace tiepoint {
namespace {

// A disk is bound by latency with less under way.
constexpr CheckpointReader::Pace kOwnPace{Caching::kDirect, 8, 4 << 20};
// Each request to an object store waits long for its first byte.
constexpr CheckpointReader::Pace kObjectPace{Caching::kDirect, 8, 8 << 20};
// Files are opened before they are read, so that pruning cannot take them away in mid-load. This
// many at a time stay well within the usual limit on descriptors.
constexpr size_t kOpenAtOnce = 128;

// Whether other ranks are likely to read the same blocks.
bool IsShared(const Fragment& fragment, int64_t block_size) {
  const Runs& runs = fragment.in_tensor;
  return !runs.contiguous() || runs.bytes() == fragment.tensor_bytes || runs.bytes() < block_size;
}

}  // namespace

// Copying out of the page cache is bound by the cores, which the other ranks need too, and is
// quickest in steps that stay in a core's own cache.
CheckpointReader::Pace CheckpointReader::SharedPace() {
  const int cores = static_cast<int>(std::thread::hardware_concurrency());
  return {Caching::kCached, std::clamp(cores / 2, 1, 4), 512 << 10};
}

// A device takes the bytes straight from where they were read and checked, if that is pinned.
absl::StatusOr<std::span<std::byte>> ReadBuffersFor(std::span<const Want> wants, int64_t size,
                                                    Mapping& own) {
  for (const Want& want : wants) {
    if (DeviceMemory* device = DeviceMemory::Of(want.fragment->view.memory)) {
      return device->Pinned(size);
    }
  }
  TP_ASSIGN_OR_RETURN(own, Mapping::Create(size));
  return own.bytes();
}

Info ToInfo(const v1::Checkpoint& summary) {
  Info info{.name = summary.name(),
            .path = summary.path(),
            .pinned = summary.pinned(),
            .damage = summary.damage().message(),
            .copied = summary.copied(),
            .rescued = summary.manifest().rescued(),
            .abandoned = summary.abandoned()};
  for (const v1::NanReport::Parameter& tensor : summary.diverged())
    info.diverged.push_back({tensor.part(), tensor.name()});
  const v1::Manifest& manifest = summary.manifest();
  info.id = manifest.id();
  info.sequence = manifest.sequence();
  info.time =
      absl::FromUnixSeconds(manifest.time().seconds()) + absl::Nanoseconds(manifest.time().nanos());
  if (manifest.has_step()) info.step = manifest.step();
  info.metrics.insert(manifest.metrics().begin(), manifest.metrics().end());
  info.world_size = manifest.world_size();
  info.size = TotalSize(manifest);
  info.parts.assign(manifest.parts().begin(), manifest.parts().end());
  for (const v1::TieGroup& tie : manifest.ties()) {
    info.ties.push_back({tie.part(), NamesInMemory(tie)});
  }
  if (manifest.has_nan()) {
    std::vector<TensorName>& nan = info.nan.emplace();
    for (const v1::NanReport::Parameter& parameter : manifest.nan().parameters())
      nan.push_back({parameter.part(), parameter.name()});
  }
  return info;
}

absl::StatusOr<std::shared_ptr<const CheckpointReader>> CheckpointReader::Open(
    const v1::Checkpoint& summary, FileOpener opener, bool nearby, Setting setting) {
  TP_ASSIGN_OR_RETURN(
      StoredCheckpoint stored,
      StoredCheckpoint::Open(std::move(opener), summary.path(), summary.manifest().id()));
  return std::make_shared<const CheckpointReader>(ToInfo(summary), std::move(stored), nearby,
                                                  std::move(setting));
}

CheckpointReader::CheckpointReader(Info info, StoredCheckpoint stored, bool nearby, Setting setting)
    : info_(std::move(info)),
      stored_(std::move(stored)),
      nearby_(nearby),
      setting_(std::move(setting)) {
  for (const v1::StoredFile& file : stored_.manifest().files()) {
    files_.push_back({file.path(), file.size(), ChecksumOf(file)});
  }
  tensors_.reserve(stored_.table().size());
  for (const TableEntry& entry : stored_.table()) {
    tensors_.push_back({entry.part, entry.name, entry.dtype, entry.shape,
                        stored_.table()[entry.kept].name, files_[entry.file].path,
                        entry.assembly == nullptr ? entry.bytes.begin : -1, entry.bytes.size(),
                        entry.checksum, entry.rank_copies != nullptr});
  }
}

absl::StatusOr<Checkpoint> CheckpointReader::WithAssemblies(
    const v1::TensorTable& assemblies) const {
  TP_ASSIGN_OR_RETURN(StoredCheckpoint stored, stored_.WithAssemblies(assemblies));
  return Checkpoint(
      std::make_shared<const CheckpointReader>(info_, std::move(stored), nearby_, setting_));
}

absl::Status CheckpointReader::FillFromFiles(const Match& match, bool in_company,
                                             const ProgressFn& progress) const {
  std::vector<Want> own;
  std::vector<Want> shared;
  int64_t total = 0;
  for (const Want& want : match.wants) {
    const bool cache =
        in_company && nearby_ && IsShared(*want.fragment, stored_.manifest().block_size());
    (cache ? shared : own).push_back(want);
    total += want.fragment->in_tensor.bytes();
  }
  const bool from_objects = info_.path.starts_with(kS3Scheme);
  std::atomic<int64_t> done = 0;
  const auto poll = [&] { return progress(done, total); };
  TP_RETURN_IF_ERROR(Read(own, from_objects ? kObjectPace : kOwnPace, done, poll));
  TP_RETURN_IF_ERROR(Read(shared, SharedPace(), done, poll));
  return match.ZeroPadding();
}

absl::Status CheckpointReader::Read(std::span<const Want> wants, Pace pace,
                                    std::atomic<int64_t>& done,
                                    const std::function<absl::Status()>& poll) const {
  if (wants.empty()) return absl::OkStatus();
  const int64_t block_size = stored_.manifest().block_size();
  const int64_t read_size = std::max<int64_t>(pace.read_size / block_size, 1) * block_size;
  std::vector<PlannedRead> reads = PlanReads(wants, block_size, read_size);
  std::vector<std::pair<int, ByteRange>> ranges;
  for (PlannedRead& read : reads) {
    read.range.end = std::min(read.range.end, files_[read.file].size);
    ranges.emplace_back(read.file, read.range);
  }
  TP_RETURN_IF_ERROR(stored_.FetchChecksums(ranges));
  Mapping own_buffers;
  TP_ASSIGN_OR_RETURN(const auto buffers,
                      ReadBuffersFor(wants, pace.workers * read_size, own_buffers));
  std::vector<SliceCopier> copiers(pace.workers);

  for (size_t first = 0, end = 0; first < reads.size(); first = end) {
    std::map<int, std::unique_ptr<ReadableFile>> open;
    for (; end < reads.size() && open.size() < kOpenAtOnce; ++end) {
      std::unique_ptr<ReadableFile>& source = open[reads[end].file];
      if (source == nullptr) {
        TP_ASSIGN_OR_RETURN(source, stored_.OpenFile(reads[end].file, pace.caching));
      }
    }
    const auto read_one = [&](size_t index, int worker) -> absl::Status {
      const PlannedRead& read = reads[first + index];
      const auto buffer = buffers.subspan(worker * read_size, read.range.size());
      TP_RETURN_IF_ERROR(
          stored_.ReadBlocks(read.file, *open.at(read.file), read.range.begin, buffer));
      for (const Want* want : read.wants) {
        const ByteRange in_tensor{read.range.begin - want->tensor_offset,
                                  read.range.end - want->tensor_offset};
        TP_RETURN_IF_ERROR(copiers[worker].Import(*want->fragment, in_tensor, buffer.data()));
        done += want->fragment->in_tensor.Packed(in_tensor).size();
      }
      return absl::OkStatus();
    };
    TP_RETURN_IF_ERROR(ParallelFor(end - first, pace.workers, read_one, poll));
  }
  return absl::OkStatus();
}

std::string DescribeLeftOut(const Checkpoint& source, const v1::ListFilesResponse& listed) {
  std::vector<std::string> paths;
  for (const std::string& path : listed.left_out()) paths.push_back(Quote(path));
  return absl::StrCat("left out ", FormatList(paths), ", which somebody has put into ",
                      Quote(source.info().path),
                      ": hidden and unreadable files, links and other checkpoints are not copied");
}

}  // namespace tiepoint
