// Whether an object store enforces conditional puts. Some accept the conditions and ignore them,
// and some refuse even those that hold.
//
// Each trial has a key of its own, as stores limit how often one key is written. The objects are
// empty journals under a lease, so those of a process that dies here are cleared like any other.

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/names.h"
#include "store/s3/bucket.h"
#include "store/s3/object_commit.h"
#include "store/s3/object_storage.h"
#include "tiepoint/shard/errors.h"
#include "tiepoint/v1/journal.pb.h"

namespace tiepoint {
namespace objects {
namespace {

// A put over an object that exists.
struct Trial {
  std::string_view condition;  // if empty, the object's version, which is the only one that holds
  std::string_view fault;
};

constexpr std::array<Trial, 3> kTrials = {{
    {Bucket::kIfAbsent, "it ignores If-None-Match"},
    {"\"00000000000000000000000000000000\"", "it ignores If-Match"},
    {"", "it refuses an If-Match that holds"},
}};

absl::Status Unfit(const Catalogue& run, std::string_view fault) {
  return WithKind(
      absl::UnimplementedError(absl::StrCat(
          Quote(run.storage().Locate(run.Path(""))),
          " has no conditional puts, without which two jobs could mix their files: ", fault)),
      ErrorKind::kStorage);
}

// Returns the object as it is afterwards. The put's own answer proves nothing, as it may be that
// of a second try.
absl::StatusOr<Bucket::Object> PutAndGet(const Catalogue& run, const std::string& key,
                                         const std::string& contents, std::string_view condition) {
  Bucket& bucket = BucketOf(run.storage());
  const absl::Status put = bucket.Put(key, contents, condition);
  if (absl::IsUnimplemented(put)) return Unfit(run, put.message());
  if (!absl::IsAlreadyExists(put)) TP_RETURN_IF_ERROR(put);
  absl::StatusOr<Bucket::Object> object = bucket.Get(key);
  if (!put.ok() && absl::IsNotFound(object.status())) {
    return Unfit(run, "it refuses an If-None-Match that holds");
  }
  return object;
}

absl::Status Try(const Catalogue& run, const std::string& lease, const std::string& key,
                 const Trial& trial) {
  v1::Journal journal;
  journal.set_owner(lease);
  journal.set_name("before");
  TP_ASSIGN_OR_RETURN(const Bucket::Object before,
                      PutAndGet(run, key, journal.SerializeAsString(), Bucket::kIfAbsent));
  journal.set_name("after");
  const bool holds = trial.condition.empty();
  TP_ASSIGN_OR_RETURN(
      const Bucket::Object after,
      PutAndGet(run, key, journal.SerializeAsString(), holds ? before.version : trial.condition));
  const bool written = after.contents != before.contents;
  return written == holds ? absl::OkStatus() : Unfit(run, trial.fault);
}

absl::Status Probe(const Catalogue& run) {
  const std::string id = RandomId();
  TP_ASSIGN_OR_RETURN(const auto lease, run.storage().TakeLease(run.Path(kLeaseFolder, id)));
  // All trials run, so that the fault that is named does not depend on which ends first.
  std::array<absl::Status, kTrials.size()> results;
  absl::Status status = ParallelFor(kTrials.size(), kTrials.size(), [&](size_t i, int) {
    const std::string key = run.Path(kStagingFolder, absl::StrCat(id, ".probe-", i));
    results[i] = Try(run, id, key, kTrials[i]);
    results[i].Update(BucketOf(run.storage()).Delete(key));
    return absl::OkStatus();
  });
  for (const absl::Status& result : results) status.Update(result);
  return status;
}

}  // namespace

}  // namespace objects

absl::Status ObjectCommit::CheckFit(const Catalogue& run) const {
  Bucket& bucket = BucketOf(run.storage());
  if (bucket.known_fit()) return absl::OkStatus();
  const absl::Status status = objects::Probe(run);
  if (status.ok()) bucket.set_known_fit();
  if (!absl::IsPermissionDenied(status)) return status;
  return WithKind(
      absl::PermissionDeniedError(absl::StrCat(
          "the credentials are read-only or lack a right that a save needs: ", status.message())),
      ErrorKind::kStorage);
}

}  // namespace tiepoint
