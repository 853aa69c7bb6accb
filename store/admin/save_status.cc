#include "store/admin/save_status.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "base/random_id.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "google/protobuf/util/time_util.h"
#include "store/names.h"

namespace tiepoint {
namespace {

constexpr absl::Duration kInterval = absl::Seconds(1);
constexpr int64_t kLongestStatus = 16 << 20;

std::string LeaseOf(const Catalogue& run, const std::string& file) {
  return run.Path(kStatusFolder, file.substr(0, file.find('.')));
}

bool IsLong(const v1::SaveProgress& save) {
  const int64_t start =
      google::protobuf::util::TimeUtil::TimestampToMicroseconds(save.start_time());
  return absl::Now() - absl::FromUnixMicros(start) > kInterval;
}

}  // namespace

SaveStatusWriter::SaveStatusWriter(Catalogue run, std::function<Saves()> look)
    : thread_(&SaveStatusWriter::Work, this, std::move(run), std::move(look)) {}

SaveStatusWriter::~SaveStatusWriter() {
  stopping_.Notify();
  thread_.join();
}

void SaveStatusWriter::ClearDead(const Catalogue& run) {
  Storage& storage = run.storage();
  for (const std::string& file :
       storage.List(run.Path(kStatusFolder)).value_or(std::vector<std::string>())) {
    if (!storage.IsLeased(LeaseOf(run, file)).value_or(true))
      storage.Remove(run.Path(kStatusFolder, file)).IgnoreError();
  }
}

void SaveStatusWriter::Work(const Catalogue& run, const std::function<Saves()>& look) {
  const RetryScope no_retries({.timeout = absl::ZeroDuration()});
  Storage& storage = run.storage();
  std::unique_ptr<Lease> lease;
  std::string id;
  std::string shown;
  for (int64_t number = 0; !stopping_.WaitForNotificationWithTimeout(kInterval); ++number) {
    v1::ListSavesResponse response;
    for (v1::SaveProgress& save : look()) {
      if (IsLong(save)) *response.add_saves() = std::move(save);
    }
    if (lease == nullptr && !response.saves().empty() &&
        storage.MakeDirectories(run.Path(kStatusFolder)).ok()) {
      ClearDead(run);
      id = RandomId();
      lease = storage.TakeLease(run.Path(kStatusFolder, id)).value_or(nullptr);
    }
    // The one before stays until this one is whole.
    const std::string before = std::exchange(shown, "");
    if (lease != nullptr && !response.saves().empty()) {
      shown = run.Path(kStatusFolder, absl::StrFormat("%s.%012d", id, number));
      WriteFile(storage, shown, response.SerializeAsString()).IgnoreError();
    }
    if (!before.empty()) storage.Remove(before).IgnoreError();
    if (shown.empty()) lease.reset();
  }
  if (!shown.empty()) storage.Remove(shown).IgnoreError();
}

absl::StatusOr<std::vector<v1::SaveProgress>> ReadSaveStatus(const Catalogue& run) {
  Storage& storage = run.storage();
  TP_ASSIGN_OR_RETURN(const auto files, storage.List(run.Path(kStatusFolder)));
  std::vector<v1::SaveProgress> saves;
  std::set<std::string> done;
  for (const std::string& file : files) {
    const std::string path = run.Path(kStatusFolder, file);
    const std::string lease = LeaseOf(run, file);
    if (path == lease || done.contains(lease)) continue;
    TP_ASSIGN_OR_RETURN(const bool is_live, storage.IsLeased(lease));
    const auto opened = storage.Open(path, Caching::kCached);
    if (!is_live || absl::IsNotFound(opened.status())) continue;
    TP_RETURN_IF_ERROR(opened.status());
    v1::ListSavesResponse response;
    if (!response.ParseFromString(ReadAll(**opened, kLongestStatus).value_or(""))) continue;
    saves.insert(saves.end(), response.saves().begin(), response.saves().end());
    done.insert(lease);
  }
  return saves;
}

}  // namespace tiepoint
