#include "store/s3/name_claim.h"

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/parallel.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/names.h"
#include "store/s3/backoff.h"
#include "store/s3/bucket.h"
#include "store/s3/object_storage.h"

namespace tiepoint::objects {
namespace {

// Longer than a dead owner's lease lasts.
constexpr absl::Duration kLongestWait = absl::Minutes(4);

std::string KeyOf(const Catalogue& run, const v1::Journal& journal, size_t file) {
  return run.Path(journal.name(), journal.files(static_cast<int>(file)).path());
}

absl::Status DeleteOnce(Bucket& bucket, std::string_view key) {
  RetryLimit once = RetryScope::Current();
  once.timeout = absl::ZeroDuration();
  const RetryScope scope(std::move(once));
  return bucket.Delete(key);
}

// Removes the journal's files, unless there is a manifest.
absl::Status RemoveUnlisted(const Catalogue& run, const v1::Journal& journal) {
  // Only the claim's owner makes a manifest, so none can appear between this and the removal.
  const absl::Status manifest =
      BucketOf(run.storage()).Head(run.Path(journal.name(), kManifestFile)).status();
  if (!absl::IsNotFound(manifest)) return manifest;
  std::vector<std::string> keys;
  keys.reserve(journal.files_size());
  for (int file = 0; file < journal.files_size(); ++file) keys.push_back(KeyOf(run, journal, file));
  return RemoveClaimed(run, journal, keys);
}

}  // namespace

absl::StatusOr<v1::Journal> ReadJournal(const Catalogue& run, const std::string& key,
                                        std::string* version) {
  TP_ASSIGN_OR_RETURN(Bucket::Object object, BucketOf(run.storage()).Get(key));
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

absl::Status CheckOwner(const Catalogue& run, const v1::Journal& journal) {
  const absl::StatusOr<v1::Journal> there = ReadJournal(run, run.Path(kNameFolder, journal.name()));
  if (there.ok() && there->owner() == journal.owner()) return absl::OkStatus();
  if (!absl::IsNotFound(there.status())) TP_RETURN_IF_ERROR(there.status());
  return absl::AbortedError(
      absl::StrCat("another process has taken over checkpoint ", Quote(journal.name())));
}

absl::Status AbortUploads(const Catalogue& run, const v1::Journal& journal) {
  return ParallelFor(journal.files_size(), kRequestsAtOnce, [&](size_t file, int) {
    const std::string& upload = journal.files(static_cast<int>(file)).upload();
    if (upload.empty()) return absl::OkStatus();
    return BucketOf(run.storage()).AbortUpload(KeyOf(run, journal, file), upload);
  });
}

absl::Status RemoveClaimed(const Catalogue& run, const v1::Journal& journal,
                           std::span<const std::string> keys) {
  TP_RETURN_IF_ERROR(CheckOwner(run, journal));
  return ParallelFor(keys.size(), kRequestsAtOnce, [&](size_t i, int) -> absl::Status {
    for (Backoff backoff;;) {
      const absl::Status status = DeleteOnce(BucketOf(run.storage()), keys[i]);
      if (!absl::IsUnavailable(status) || !backoff.Wait(RetryScope::Current().timeout)) {
        return status;
      }
      TP_RETURN_IF_ERROR(CheckOwner(run, journal));
    }
  });
}

absl::Status Claim(const Catalogue& run, const v1::Journal& journal) {
  const std::string key = run.Path(kNameFolder, journal.name());
  Backoff backoff;
  bool free = true;
  do {
    if (free) {
      const absl::Status put =
          BucketOf(run.storage()).Put(key, journal.SerializeAsString(), Bucket::kIfAbsent);
      if (!absl::IsAlreadyExists(put)) return put;
    }
    // The first of two tries may have worked.
    if (CheckOwner(run, journal).ok()) return absl::OkStatus();
    TP_ASSIGN_OR_RETURN(free, ResolveClaim(run, journal.name(), journal.owner()));
  } while (backoff.Wait(kLongestWait));
  return absl::AbortedError(
      absl::StrCat("another process has been changing checkpoint ", Quote(journal.name()), " for ",
                   absl::FormatDuration(absl::Trunc(backoff.elapsed(), absl::Seconds(1)))));
}

absl::Status Release(const Catalogue& run, const v1::Journal& journal, bool undo) {
  absl::Status status;
  if (undo) {
    TP_RETURN_IF_ERROR(AbortUploads(run, journal));
    status = RemoveUnlisted(run, journal);
  }
  const std::string key = run.Path(kNameFolder, journal.name());
  if (status.ok()) status = RemoveClaimed(run, journal, {&key, 1});
  return absl::IsAborted(status) ? absl::OkStatus() : status;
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
  // A frozen owner may wake up and remove objects, so those keys are not used again.
  TP_ASSIGN_OR_RETURN(const bool may_wake,
                      MayHolderLive(run.storage(), run.Path(kLeaseFolder, journal->owner())));
  if (may_wake)
    TP_RETURN_IF_ERROR(
        BucketOf(run.storage()).Put(run.Path(kAliasFolder, name), "", Bucket::kAlways));
  // Abort the uploads before the swap, so that the owner is fenced even if another taker wins.
  TP_RETURN_IF_ERROR(AbortUploads(run, *journal));
  journal->set_owner(taker);
  const absl::Status swapped =
      BucketOf(run.storage()).Put(key, journal->SerializeAsString(), version);
  if (!absl::IsAlreadyExists(swapped) && !absl::IsNotFound(swapped)) TP_RETURN_IF_ERROR(swapped);
  // Release checks for itself whether the swap has worked.
  TP_RETURN_IF_ERROR(Release(run, *journal, /*undo=*/true));
  return swapped.ok();
}

}  // namespace tiepoint::objects
