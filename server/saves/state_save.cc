#include "server/saves/state_save.h"

#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/catalogue/divergence.h"
#include "store/catalogue/pruning.h"
#include "store/catalogue/rollback.h"

namespace tiepoint {
namespace {

void WarnOfDrift(const Catalogue& run, const MergePlan& merge) {
  std::set<std::string> names;
  for (const MergedTensor& copy : merge.tensors()) {
    if (!copy.original) continue;
    const MergedTensor& tensor = merge.tensors()[copy.original->tensor];
    if (tensor.drift != Tensor::Drift::kAllowed) continue;
    const PartAssemblies& assemblies = merge.assemblies().at(tensor.part);
    names.insert(Quote(JoinPath(tensor.part, assemblies.NameInMemory(tensor.names[0].name))));
  }
  if (names.empty()) return;
  run.Warn("drift", absl::StrCat("the replicas of ", FormatList({names.begin(), names.end()}),
                                 " differ between ranks. Each rank's are saved, and it gets them "
                                 "back on the same layout. Any other layout, and the model's own "
                                 "files, get the lowest rank's"));
}

}  // namespace

absl::Status CompleteManifest(const Catalogue& run, const v1::Save& save, const v1::Manifest& marks,
                              v1::Manifest& manifest) {
  manifest.MergeFrom(marks);
  if (save.has_step()) manifest.set_step(save.step());
  *manifest.mutable_metrics() = save.metrics();
  return JudgeDivergence(run, manifest);
}

StateSave::StateSave(Catalogue run, v1::Save save, const v1::Retention& fallback)
    : run_(std::move(run)), save_(std::move(save)) {
  if (HasRule(save_.retention())) return;
  const int keep_state = save_.retention().keep_state();
  *save_.mutable_retention() = fallback;
  if (keep_state > 0) save_.mutable_retention()->set_keep_state(keep_state);
}

absl::StatusOr<FilePlan> StateSave::PlanFiles(const MergePlan& merge) const {
  return FilePlan::Of(merge, save_.max_file_size());
}

bool StateSave::MakeRoom() const { return PruneForRoom(run_, save_.retention()); }

absl::Status StateSave::RollBackIfAsked(int64_t term) const {
  return save_.has_resumes_from() && term > 0 ? RollBackOnce(run_, save_.resumes_from(), term)
                                              : absl::OkStatus();
}

absl::StatusOr<Contents> StateSave::Describe(WrittenSave save, const v1::Manifest& marks) const {
  TP_ASSIGN_OR_RETURN(const auto checksums, TensorChecksums(save.merge, save.files, save.written));
  TP_RETURN_IF_ERROR(save.merge.CompareCopies(save.digests, checksums));
  WarnOfDrift(run_, save.merge);

  TP_ASSIGN_OR_RETURN(Contents contents, Contents::Of(save.merge, save.files, save.written,
                                                      save.block_size, std::move(save.values)));
  v1::Manifest& manifest = contents.manifest;
  manifest.set_world_size(static_cast<int>(save.digests.size()));
  *manifest.mutable_nan() = std::move(save.nans);
  TP_RETURN_IF_ERROR(CompleteManifest(run_, save_, marks, manifest));
  return contents;
}

absl::StatusOr<CommitRequest> JobSave::Admit() {
  TP_RETURN_IF_ERROR(line_.Check());
  TP_RETURN_IF_ERROR(RollBackIfAsked(line_.term()));
  return RequestOf(save_);
}

absl::StatusOr<Contents> JobSave::ContentsOf(WrittenSave save) const {
  v1::Manifest marks;
  marks.set_term(line_.term());
  return Describe(std::move(save), marks);
}

absl::Status JobSave::BeforeCommit(std::string_view name, std::string_view attempt) {
  return line_.Announce(name, attempt);
}

void JobSave::NoteCommitted(const v1::Checkpoint& committed) const {
  const v1::Manifest& manifest = committed.manifest();
  if (!committed.diverged().empty()) {
    run_.Warn(manifest.id(),
              absl::StrCat("saved a NaN or an infinity: checkpoint ", Quote(committed.name()),
                           " has one in ", FormatTensors(committed.diverged()),
                           ". It has diverged, so no job will resume from it"));
  } else if (!manifest.nan().parameters().empty()) {
    run_.Warn("NaN", absl::StrCat("saved a NaN: checkpoint ", Quote(committed.name()),
                                  " has one in ", FormatTensors(manifest.nan().parameters())));
  }
}

absl::Status JobSave::Prune(const v1::Checkpoint& committed) const {
  if (!PrunesOrStrips(save_.retention())) return absl::OkStatus();
  return tiepoint::Prune(run_, save_.retention(), committed.stored_name());
}

}  // namespace tiepoint
