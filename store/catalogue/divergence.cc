#include "store/catalogue/divergence.h"

#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "base/text.h"
#include "store/catalogue/line.h"
#include "store/format/stored_checkpoint.h"

namespace tiepoint {
namespace {

// Adds those of `now` that are not in `before`.
void AddNew(const NanNames& now, const NanNames& before, NanNames& out) {
  std::set<std::pair<std::string_view, std::string_view>> known;
  for (const auto& tensor : before) known.emplace(tensor.part(), tensor.name());
  for (const auto& tensor : now) {
    if (!known.contains({tensor.part(), tensor.name()})) *out.Add() = tensor;
  }
}

NanNames NewNans(const v1::Manifest& manifest, const v1::Manifest* last_sound) {
  NanNames names;
  const bool is_of_training = manifest.term() > 0 || manifest.rescued() ||
                              (manifest.has_step() && HasTrainingState(manifest));
  if (last_sound == nullptr && !is_of_training) return names;
  const v1::NanReport& before =
      last_sound == nullptr ? v1::NanReport::default_instance() : last_sound->nan();
  AddNew(manifest.nan().parameters(), before.parameters(), names);
  AddNew(manifest.nan().optimizer_tensors(), before.optimizer_tensors(), names);
  return names;
}

}  // namespace

absl::Status JudgeDivergence(const Catalogue& run, v1::Manifest& manifest) {
  NanNames& verdict = *manifest.mutable_divergence()->mutable_tensors();
  if (manifest.nan().ByteSizeLong() == 0) return absl::OkStatus();
  TP_ASSIGN_OR_RETURN(const Catalogue::Scanned scanned, run.Scan());
  const Listed* last = Latest(scanned.checkpoints);
  verdict = NewNans(manifest, last == nullptr ? nullptr : &last->manifest());
  // Releases 1 and 2 did not look for infinities.
  if (last == nullptr || !last->manifest().has_divergence()) return absl::OkStatus();

  NanNames infinite;
  AddNew(manifest.nan().infinite(), last->manifest().nan().infinite(), infinite);
  if (infinite.empty()) return absl::OkStatus();
  // A parameter that the last commit lacks may have been born with its infinity.
  const auto stored = StoredCheckpoint::Open(OpenerFor(run.shared_storage(), last->folder), "");
  NanNames known;
  for (const auto& tensor : infinite) {
    if (!stored.ok() || stored->Find(tensor.part(), tensor.name()) >= 0) *known.Add() = tensor;
  }
  AddNew(known, NanNames(verdict), verdict);
  return absl::OkStatus();
}

NanNames DivergedIn(const v1::Manifest& manifest, const v1::Manifest* last_sound) {
  return manifest.has_divergence() ? manifest.divergence().tensors()
                                   : NewNans(manifest, last_sound);
}

std::string FormatTensors(const NanNames& names) {
  std::vector<std::string> quoted;
  for (const auto& tensor : names) quoted.push_back(Quote(JoinPath(tensor.part(), tensor.name())));
  return FormatList(quoted);
}

}  // namespace tiepoint
