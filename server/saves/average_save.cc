#include "server/saves/average_save.h"

#include <utility>

#include "base/random_id.h"
#include "base/status_macros.h"
#include "google/protobuf/util/time_util.h"

namespace tiepoint {

absl::StatusOr<Contents> AverageSave::ContentsOf(WrittenSave save) const {
  const v1::Average& average = save_.average();
  if (average.sources().empty()) return absl::InvalidArgumentError("the average has no sources");
  TP_ASSIGN_OR_RETURN(const auto checksums, TensorChecksums(save.merge, save.files, save.written));
  TP_RETURN_IF_ERROR(save.merge.CompareCopies(save.digests, checksums));
  TP_ASSIGN_OR_RETURN(Contents contents, Contents::Of(save.merge, save.files, save.written,
                                                      save.block_size, std::move(save.values)));
  contents.AddToTable(average.assemblies());
  v1::Manifest& manifest = contents.manifest;
  *manifest.mutable_averaged() = average.sources();
  *manifest.mutable_ties() = average.ties();
  *manifest.mutable_nan() = std::move(save.nans);
  manifest.mutable_divergence();
  manifest.set_world_size(1);
  if (save_.has_step()) manifest.set_step(save_.step());
  manifest.set_name(save_.name());
  manifest.set_run_id(RandomId());
  manifest.set_sequence(1);
  *manifest.mutable_time() = google::protobuf::util::TimeUtil::GetCurrentTime();
  return contents;
}

}  // namespace tiepoint
