#include "server/coordinator/read_back.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "shard/geometry/checksum.h"

namespace tiepoint {

absl::Status ReadBackShares(Storage& storage, const WritePlan& write_plan,
                            const std::vector<SharedFile>& files,
                            const std::vector<WrittenFile>& written, int64_t block_size) {
  constexpr int kReadsAtOnce = 8;
  std::vector<WritePlan::Sample> samples;
  for (const WritePlan::Share& share : write_plan.shares())
    samples.insert(samples.end(), share.samples.begin(), share.samples.end());
  return ParallelFor(samples.size(), kReadsAtOnce, [&](size_t i, int) -> absl::Status {
    const int number = samples[i].file;
    const int64_t block = samples[i].byte / block_size;
    const SharedFile& file = files[number];
    std::string bytes(std::min(block_size, file.size - (block * block_size)), '\0');
    TP_ASSIGN_OR_RETURN(const auto source, storage.Open(file.path, Caching::kCached));
    TP_RETURN_IF_ERROR(
        source->ReadAt(block * block_size, std::as_writable_bytes(std::span(bytes))));
    if (Checksum(bytes) == written[number].blocks[block]) return absl::OkStatus();
    return absl::DataLossError(
        absl::StrCat("the file system has not kept what a writer wrote at byte ",
                     block * block_size, " of ", Quote(storage.Locate(file.path))));
  });
}

}  // namespace tiepoint
