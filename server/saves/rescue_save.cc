#include "server/saves/rescue_save.h"

#include <map>
#include <string>

#include "base/status_macros.h"
#include "base/status_proto.h"
#include "snapshot/rescue_rule.h"
#include "store/catalogue/commit.h"
#include "store/catalogue/pruning.h"

namespace tiepoint {
namespace {

absl::StatusOr<std::vector<uint64_t>> Choose(const Catalogue& run,
                                             const std::vector<const v1::Rescue*>& requests) {
  std::map<std::string, std::string> names;
  for (const v1::Rescue* request : requests)
    names[request->saves().reported_attempt()] = request->saves().reported_name();
  names.erase("");
  // The job's own coordinator may be committing a save at this moment.
  std::map<std::string, bool> committed;
  for (const auto& [attempt, name] : names) {
    TP_ASSIGN_OR_RETURN(const auto checkpoint, Recall(run, name, attempt));
    if (checkpoint) committed[attempt] = checkpoint->diverged().empty();
  }
  return ChooseSnapshots(requests, committed);
}

}  // namespace

absl::StatusOr<std::vector<uint64_t>> TakeRescueStage(
    const Catalogue& run, const RescueRecord& record,
    const std::vector<const v1::Rescue*>& requests) {
  const v1::Rescue& first = *requests.front();
  const std::vector<uint64_t> none;
  if (first.stage() == v1::Rescue::STAGE_OPEN) {
    TP_RETURN_IF_ERROR(record.Open());
    return none;
  }
  if (first.stage() == v1::Rescue::STAGE_CLOSE) {
    record.End(FromProto(first.outcome()));
    return none;
  }
  TP_RETURN_IF_ERROR(record.Begin());
  return Choose(run, requests);
}

absl::Status RescueSave::CheckStands() const {
  TP_ASSIGN_OR_RETURN(const Catalogue::Scanned scanned, run_.Scan());
  const absl::Status stands = CheckSnapshotStands(scanned, save_.term());
  // Nothing is lost that the next job should hear of.
  if (!stands.ok()) record_.End(absl::OkStatus());
  return stands;
}

absl::StatusOr<CommitRequest> RescueSave::Admit() {
  TP_RETURN_IF_ERROR(record_.CheckOpen());
  TP_RETURN_IF_ERROR(CheckStands());
  const absl::Status rolled_back = RollBackIfAsked(save_.term());
  if (absl::IsAborted(rolled_back)) record_.End(absl::OkStatus());
  TP_RETURN_IF_ERROR(rolled_back);
  CommitRequest request{.umask = RequestOf(save_).umask};
  TP_ASSIGN_OR_RETURN(request.name, NameForRescue(run_, save_.name()));
  return request;
}

absl::StatusOr<Contents> RescueSave::ContentsOf(WrittenSave save) const {
  v1::Manifest marks;
  marks.set_term(save_.term());
  marks.set_rescued(true);
  return Describe(std::move(save), marks);
}

absl::Status RescueSave::BeforeCommit(std::string_view name, std::string_view attempt) {
  TP_RETURN_IF_ERROR(record_.Announce(name, attempt));
  return CheckStands();
}

absl::Status RescueSave::Prune(const v1::Checkpoint& /*committed*/) const {
  return tiepoint::Prune(run_, v1::Retention());
}

}  // namespace tiepoint
