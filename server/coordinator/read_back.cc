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
  struct Sample {
    int file;
    int64_t block;
  };
  std::vector<Sample> samples;
  for (const WritePlan::Share& share : write_plan.shares()) {
    for (size_t i = 0; i < share.samples.size(); ++i) {
      const auto& [file, writer, range] = write_plan.windows()[share.samples[i]];
      if (range.empty()) continue;
      samples.push_back({file, (i == 0 ? range.end - 1 : range.begin) / block_size});
    }
  }
  return ParallelFor(samples.size(), kReadsAtOnce, [&](size_t i, int) -> absl::Status {
    const auto [number, block] = samples[i];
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
