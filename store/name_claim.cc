#include "store/name_claim.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "shard/status_macros.h"
#include "shard/text.h"
#include "store/bucket.h"
#include "store/names.h"
#include "store/parallel.h"

namespace tiepoint::objects {
namespace {

// Longer than a dead owner's lease lasts.
constexpr absl::Duration kLongestWait = absl::Minutes(4);

std::string KeyOf(const Catalogue& run, const v1::Journal& journal, size_t file) {
  return run.Path(journal.name(), journal.files(static_cast<int>(file)).path());
}

}  // namespace

absl::StatusOr<v1::Journal> ReadJournal(const Catalogue& run, const std::string& key,
                                        std::string* version) {
  TP_ASSIGN_OR_RETURN(Bucket::Object object, run.storage().bucket()->Get(key));
  v1::Journal journal;
  const auto fit = [](const auto& file) { return CheckFilePath(file.path()).ok(); };
  if (!journal.ParseFromString(object.contents) || !CheckName("", journal.name()).ok() ||
      !CheckName("", journal.owner()).ok() || !std::ranges::all_of(journal.files(), fit)) {
    return absl::DataLossError(
        absl::StrCat(Quote(run.storage().Locate(key)), " is damaged; remove it"));
  }
  if (version != nullptr) *version = std::move(object.version);
  return journal;
}

absl::Status AbortUploads(const Catalogue& run, const v1::Journal& journal) {
  return ParallelFor(journal.files_size(), kRequestsAtOnce, [&](size_t file, int) {
    const std::string& upload = journal.files(static_cast<int>(file)).upload();
    if (upload.empty()) return absl::OkStatus();
    return run.storage().bucket()->AbortUpload(KeyOf(run, journal, file), upload);
  });
}

absl::Status Claim(const Catalogue& run, const v1::Journal& journal) {
  const std::string key = run.Path(kNameFolder, journal.name());
  absl::Duration pause = absl::Milliseconds(10);
  for (absl::Duration waited; waited < kLongestWait; waited += pause) {
    const absl::Status put =
        run.storage().bucket()->Put(key, journal.SerializeAsString(), Bucket::kIfAbsent);
    if (!absl::IsAlreadyExists(put)) return put;
    // The first of two tries may have worked.
    const absl::StatusOr<v1::Journal> there = ReadJournal(run, key);
    if (there.ok() && there->owner() == journal.owner()) return absl::OkStatus();
    TP_ASSIGN_OR_RETURN(const bool free, ResolveClaim(run, journal.name(), journal.owner()));
    pause = std::min(2 * pause, absl::Seconds(1));
    if (!free) absl::SleepFor(pause);
  }
  return absl::AbortedError(absl::StrCat("another process has been changing checkpoint ",
                                         Quote(journal.name()), " for ",
                                         absl::FormatDuration(kLongestWait)));
}

absl::Status Release(const Catalogue& run, const v1::Journal& journal, bool undo) {
  Bucket& bucket = *run.storage().bucket();
  if (undo) TP_RETURN_IF_ERROR(AbortUploads(run, journal));
  const std::string key = run.Path(kNameFolder, journal.name());
  const absl::StatusOr<v1::Journal> there = ReadJournal(run, key);
  if (absl::IsNotFound(there.status())) return absl::OkStatus();
  TP_RETURN_IF_ERROR(there.status());
  if (there->owner() != journal.owner()) return absl::OkStatus();
  if (undo) {
    const absl::Status manifest = bucket.Head(run.Path(journal.name(), kManifestFile)).status();
    if (!absl::IsNotFound(manifest)) {
      TP_RETURN_IF_ERROR(manifest);
    } else {
      TP_RETURN_IF_ERROR(ParallelFor(journal.files_size(), kRequestsAtOnce, [&](size_t file, int) {
        return bucket.Delete(KeyOf(run, journal, file));
      }));
    }
  }
  return bucket.Delete(key);
}

absl::StatusOr<bool> ResolveClaim(const Catalogue& run, std::string_view name,
                                  std::string_view taker, std::string_view fenced) {
  const std::string key = run.Path(kNameFolder, name);
  std::string version;
  absl::StatusOr<v1::Journal> journal = ReadJournal(run, key, &version);
  if (absl::IsNotFound(journal.status())) return true;
  TP_RETURN_IF_ERROR(journal.status());
  if (journal->owner() != fenced) {
    TP_ASSIGN_OR_RETURN(const bool live,
                        run.storage().IsLeased(run.Path(kLeaseFolder, journal->owner())));
    if (live) return false;
  }
  // Before the swap, so that the owner is fenced even if somebody else wins that.
  TP_RETURN_IF_ERROR(AbortUploads(run, *journal));
  journal->set_owner(taker);
  const absl::Status swapped =
      run.storage().bucket()->Put(key, journal->SerializeAsString(), version);
  if (!absl::IsAlreadyExists(swapped) && !absl::IsNotFound(swapped)) TP_RETURN_IF_ERROR(swapped);
  // It looks for itself whether the swap has worked.
  TP_RETURN_IF_ERROR(Release(run, *journal, /*undo=*/true));
  return swapped.ok();
}

}  // namespace tiepoint::objects
