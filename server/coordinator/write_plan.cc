#include "server/coordinator/write_plan.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "server/coordinator/share_describer.h"

namespace tiepoint {
namespace {

std::vector<WritePlan::Sample> SamplesOf(std::span<const FileStretch> stretches,
                                         std::span<const int> writers_of_file, size_t most) {
  std::vector<WritePlan::Sample> firsts;
  const FileStretch* last = &stretches.back();
  for (const FileStretch& stretch : stretches) {
    if (writers_of_file[stretch.file] == 1) continue;
    if (firsts.empty() || last->file != stretch.file)
      firsts.push_back({stretch.file, stretch.range.begin});
    last = &stretch;
  }
  if (firsts.empty() && !stretches.front().range.empty())
    firsts.push_back({stretches.front().file, stretches.front().range.begin});
  std::vector<WritePlan::Sample> samples;
  if (!last->range.empty()) samples.push_back({last->file, last->range.end - 1});
  const size_t count = std::min(most, firsts.size());
  for (size_t i = 0; i < count; ++i) samples.push_back(firsts[i * firsts.size() / count]);
  return samples;
}

}  // namespace

WritePlan::WritePlan(std::shared_ptr<const SavePlan> plan, WindowSizes sizes, const Hosts& hosts)
    : plan_(std::move(plan)), sizes_(sizes), shares_of_(hosts.of_rank.size()) {
  // Joins the windows that the writer will cut apart again.
  std::vector<std::vector<FileStretch>> stretches(hosts.of_writer.size());
  std::vector<int> writers_of_file(plan_->files.files.size());
  shares_.resize(stretches.size());
  for (const auto& [file, writer, range] : PlaceWindows(plan_->merge, plan_->files, hosts, sizes)) {
    Share& share = shares_[writer];
    std::vector<FileStretch>& own = stretches[writer];
    share.writer = writer;
    share.windows.Add(file, range);
    if (own.empty() || own.back().file != file) {
      share.files.push_back(file);
      ++writers_of_file[file];
    } else if (ByteRange& last = own.back().range;
               last.end == range.begin && last.size() % sizes.largest == 0) {
      last.end = range.end;
      continue;
    }
    own.push_back({file, range});
  }
  std::erase_if(shares_, [](const Share& share) { return share.files.empty(); });

  // About this many samples are read back in all, so that a large job's commit does not wait long.
  constexpr size_t kSamples = 1024;
  ShareDescriber describer(plan_->merge, plan_->files, hosts);
  for (int number = 0; Share& share : shares_) {
    const std::vector<FileStretch> own = std::move(stretches[share.writer]);
    share.samples = SamplesOf(own, writers_of_file, std::max<size_t>(kSamples / shares_.size(), 1));
    v1::SharePlan described = describer.Describe(share.writer, own);
    // Lustre may keep each file on one server, so the writers must not all be at the same file.
    described.set_first_file(static_cast<int>(number * share.files.size() / shares_.size()));
    share.plan = described.SerializeAsString();
    for (const v1::SharePlan::Rule& rule : described.rules()) {
      for (const int rank : rule.ranks()) {
        std::vector<int>& shares = shares_of_[rank];
        if (shares.empty() || shares.back() != number) shares.push_back(number);
      }
    }
    ++number;
  }
}

}  // namespace tiepoint
