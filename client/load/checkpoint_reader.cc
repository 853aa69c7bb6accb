#include "client/load/checkpoint_reader.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/load/block_reader.h"
#include "shard/plan/load_plan.h"
#include "store/format/manifest.h"
#include "store/open_storage.h"

namespace tiepoint {
namespace {

// Fewer come through the page cache in less time than it takes to make a ring.
constexpr int64_t kFewestBlocksInRing = 64;

// Whether other ranks are likely to read the same blocks.
bool IsShared(const Fragment& fragment, int64_t block_size) {
  const Runs& runs = fragment.in_tensor;
  return !runs.contiguous() || runs.bytes() == fragment.tensor_bytes || runs.bytes() < block_size;
}

}  // namespace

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
  info.stripped = manifest.has_stripped();
  for (const v1::Averaged& source : manifest.averaged()) info.averaged.push_back(source.name());
  info.size = summary.has_size() ? summary.size() : TotalSize(manifest);
  info.parts.assign(manifest.parts().begin(), manifest.parts().end());
  // Tied tensors that are cut have a stored tie for each of their sources.
  std::set<std::pair<std::string_view, std::vector<std::string>>> seen;
  for (const v1::TieGroup& tie : manifest.ties()) {
    const auto [group, is_new] = seen.emplace(tie.part(), NamesInMemory(tie));
    if (is_new) info.ties.push_back({tie.part(), group->second});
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

std::vector<Want> CheckpointReader::WantsOf(const Match& match, bool in_common) const {
  std::vector<Want> wants;
  std::ranges::copy_if(match.wants, std::back_inserter(wants), [&](const Want& want) {
    return in_common == (nearby_ && IsShared(*want.fragment, stored_.manifest().block_size()));
  });
  return wants;
}

ChunkNeeds CheckpointReader::NeedsInCommon(const Match& match) const {
  std::vector<Want> wants = WantsOf(match, /*in_common=*/true);
  int64_t spanned = 0;
  for (const Want& want : wants) spanned += want.fragment->in_tensor.Extent().size();
  const int64_t block_size = stored_.manifest().block_size();
  // No ring for few blocks, or for a foreign manifest whose blocks are larger than one read.
  if (spanned < kFewestBlocksInRing * block_size || block_size > ReadPace::Direct().read_size)
    wants.clear();
  return BlockReader(stored_, wants, ReadPace::Direct()).Needs();
}

absl::Status CheckpointReader::FillFromFiles(const Match& match, Company company,
                                             const ProgressFn& progress) const {
  int64_t total = 0;
  for (const Want& want : match.wants) total += want.fragment->in_tensor.bytes();
  std::atomic<int64_t> done = 0;
  const auto poll = [&] { return progress(done, total); };
  // These come first, as the ranks of a ring wait for each other.
  if (company.exists) {
    const std::vector<Want> common = WantsOf(match, /*in_common=*/true);
    const ReadPace pace = company.ring == nullptr ? ReadPace::Cached() : ReadPace::Direct();
    TP_RETURN_IF_ERROR(BlockReader(stored_, common, pace).Read(company.ring, done, poll));
  }
  const std::vector<Want> own = company.exists ? WantsOf(match, /*in_common=*/false) : match.wants;
  const ReadPace pace =
      info_.path.starts_with(kS3Scheme) ? ReadPace::Objects() : ReadPace::Direct();
  TP_RETURN_IF_ERROR(BlockReader(stored_, own, pace).Read(nullptr, done, poll));
  return match.ZeroPadding();
}

bool HasOwnBytes(const Checkpoint& checkpoint, const TensorInfo& tensor) {
  const TensorInfo& kept = *checkpoint.Find(tensor.part, tensor.kept_name);
  return tensor.name == kept.name || tensor.file != kept.file || tensor.offset != kept.offset;
}

std::string DescribeLeftOut(const Checkpoint& source, const v1::ListFilesResponse& listed) {
  std::vector<std::string> paths;
  for (const std::string& path : listed.left_out()) paths.push_back(Quote(path));
  return absl::StrCat("left out ", FormatList(paths), ", which somebody has put into ",
                      Quote(source.info().path),
                      ": hidden and unreadable files, links and other checkpoints are not copied");
}

}  // namespace tiepoint
