#include "store/format/verify.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/synchronization/mutex.h"
#include "base/parallel.h"
#include "base/posix.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/format/manifest.h"

namespace tiepoint {
namespace {

constexpr int kWorkers = 4;
constexpr int64_t kReadSize = 2 << 20;

class Verifier {
 public:
  Verifier(const StoredCheckpoint& checkpoint, const ProgressFn& progress)
      : checkpoint_(checkpoint),
        manifest_(checkpoint.manifest()),
        progress_(progress),
        total_(TotalSize(manifest_)),
        step_(std::max<int64_t>(kReadSize / manifest_.block_size(), 1) * manifest_.block_size()) {}

  absl::Status Run() {
    TP_ASSIGN_OR_RETURN(buffers_, Mapping::Create(kWorkers * step_));
    for (int file = 0; file < manifest_.files_size(); ++file) {
      TP_RETURN_IF_ERROR(Note(file, 0, VerifyFile(file)));
      TP_RETURN_IF_ERROR(progress_(done_, total_));
    }
    if (faults_.empty()) return absl::OkStatus();
    const std::string lead = absl::StrCat(checkpoint_.label(), " is damaged: ");
    std::vector<std::string> faults;
    faults.reserve(faults_.size());
    for (const auto& [place, fault] : faults_) faults.emplace_back(absl::StripPrefix(fault, lead));
    return absl::DataLossError(lead + FormatList(faults, "; "));
  }

 private:
  absl::Status VerifyFile(int file) {
    const v1::StoredFile& listed = manifest_.files(file);
    if (!listed.has_blocks()) {
      done_ += listed.size();
      return checkpoint_.ReadFile(listed.path()).status();
    }
    TP_RETURN_IF_ERROR(checkpoint_.FetchChecksums({{{file, {0, listed.size()}}}}));
    TP_ASSIGN_OR_RETURN(const auto source, checkpoint_.OpenFile(file, Caching::kDirect));
    return ParallelFor((listed.size() + step_ - 1) / step_, kWorkers,
                       [&](size_t index, int worker) {
                         const int64_t offset = static_cast<int64_t>(index) * step_;
                         const int64_t length = std::min(step_, listed.size() - offset);
                         const auto buffer = buffers_.bytes().subspan(worker * step_, length);
                         const absl::Status status =
                             checkpoint_.ReadBlocks(file, *source, offset, buffer);
                         done_ += length;
                         return Note(file, offset, status);
                       },
                       [&] { return progress_(done_, total_); });
  }

  // Keeps damage for the report, and passes any other failure on.
  absl::Status Note(int file, int64_t offset, const absl::Status& status) {
    if (!absl::IsDataLoss(status)) return status;
    const absl::MutexLock lock(mutex_);
    faults_[{file, offset}] = status.message();
    return absl::OkStatus();
  }

  const StoredCheckpoint& checkpoint_;
  const v1::Manifest& manifest_;
  const ProgressFn& progress_;
  const int64_t total_;
  const int64_t step_;
  Mapping buffers_;
  std::atomic<int64_t> done_ = 0;
  absl::Mutex mutex_;
  std::map<std::pair<int, int64_t>, std::string> faults_;
};

}  // namespace

absl::Status Verify(const StoredCheckpoint& checkpoint, const ProgressFn& progress) {
  return Verifier(checkpoint, progress).Run();
}

}  // namespace tiepoint
