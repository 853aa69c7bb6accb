#ifndef TIEPOINT_SERVER_SAVES_STATE_SAVE_H_
#define TIEPOINT_SERVER_SAVES_STATE_SAVE_H_

#include <cstdint>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/preemption/job_line.h"
#include "server/saves/save_policy.h"

namespace tiepoint {

// Adds what `save` says, and the verdict on its NaNs. `marks` has the fields that tell who saved
// it.
absl::Status CompleteManifest(const Catalogue& run, const v1::Save& save, const v1::Manifest& marks,
                              v1::Manifest& manifest);

// A save of the ranks' state, by a job or by its keepers.
class StateSave : public SavePolicy {
 public:
  // `fallback` is the daemon's retention, for a save that has no rule.
  StateSave(Catalogue run, v1::Save save, const v1::Retention& fallback);

  absl::StatusOr<FilePlan> PlanFiles(const MergePlan& merge) const override;
  bool MakeRoom() const override;

 protected:
  // Makes the rollback that the save asks for, if it is the first of this term.
  absl::Status RollBackIfAsked(int64_t term) const;
  absl::StatusOr<Contents> Describe(WrittenSave save, const v1::Manifest& marks) const;

  const Catalogue run_;
  v1::Save save_;
};

// A living job's.
class JobSave final : public StateSave {
 public:
  JobSave(Catalogue run, v1::Save save, const v1::Retention& fallback, JobLine& line)
      : StateSave(std::move(run), std::move(save), fallback), line_(line) {}

  absl::StatusOr<CommitRequest> Admit() override;
  absl::StatusOr<Contents> ContentsOf(WrittenSave save) const override;
  absl::Status BeforeCommit(std::string_view name, std::string_view attempt) override;
  void NoteCommitted(const v1::Checkpoint& committed) const override;
  absl::Status Prune(const v1::Checkpoint& committed) const override;

 private:
  JobLine& line_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_SAVES_STATE_SAVE_H_
