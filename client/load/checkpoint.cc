#include "tiepoint/client/checkpoint.h"

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/status_macros.h"
#include "client/load/checkpoint_reader.h"
#include "client/load/load.h"
#include "client/load/match.h"
#include "client/session/stall_timer.h"

namespace tiepoint {

const Info& Checkpoint::info() const { return reader_->info(); }

const std::vector<FileInfo>& Checkpoint::files() const { return reader_->files(); }

const std::vector<TensorInfo>& Checkpoint::tensors() const { return reader_->tensors(); }

const TensorInfo* Checkpoint::Find(std::string_view part, std::string_view name) const {
  const int position = reader_->stored().Find(part, name);
  return position < 0 ? nullptr : &tensors()[position];
}

const ModelNotes& Checkpoint::notes(std::string_view part) const {
  return reader_->stored().notes(part);
}

const Value& Checkpoint::values() const { return reader_->stored().values()->root(); }

absl::StatusOr<Value> Checkpoint::ReadPerRank(const Value::Path& path,
                                              const Value::Key& key) const {
  return reader_->ReadPerRank(path, key, {});
}

absl::StatusOr<std::string> Checkpoint::ReadFile(std::string_view path) const {
  return reader_->Reading({}, [&] { return reader_->stored().ReadFile(path); });
}

absl::Status Checkpoint::Read(const State& destination, const WaitOptions& wait) const {
  TP_ASSIGN_OR_RETURN(const Match match, Match::Of(*reader_, destination));
  TP_RETURN_IF_ERROR(match.RefuseMissing(*reader_));
  StallTimer timer(wait, absl::InfiniteDuration());
  return reader_->Fill(match, Company(), wait,
                       [&](int64_t, int64_t) { return timer.CheckInterrupt(); });
}

absl::StatusOr<Loaded> Checkpoint::Load(const State& destination,
                                        const LoadOptions& options) const {
  LoadPeers none;
  return LoadWith(none, *reader_, destination, options);
}

}  // namespace tiepoint
