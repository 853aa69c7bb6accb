#include "store/s3/object_revision.h"

#include <algorithm>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "store/names.h"
#include "store/s3/bucket.h"
#include "store/s3/name_claim.h"
#include "store/s3/object_storage.h"

namespace tiepoint::objects {
namespace {

constexpr int64_t kPart = 8 << 20;

class ObjectRevision : public Revision {
 public:
  ObjectRevision(const Catalogue& run, const v1::Journal& claim, std::string manifest_version)
      : run_(run),
        bucket_(BucketOf(run.storage())),
        claim_(claim),
        manifest_version_(std::move(manifest_version)) {}

  absl::Status Put(const std::string& path, int64_t size, FillBytes fill) override {
    if (size > kPart && path != kManifestFile) return Upload(path, size, fill);
    std::string contents(size, '\0');
    TP_RETURN_IF_ERROR(fill(std::as_writable_bytes(std::span(contents))));
    return path == kManifestFile ? PutManifest(contents)
                                 : bucket_.Put(KeyOf(path), contents, Bucket::kAlways);
  }

  absl::Status Remove(const std::set<std::string>& paths) override {
    std::vector<std::string> keys;
    keys.reserve(paths.size());
    for (const std::string& path : paths) keys.push_back(KeyOf(path));
    return RemoveClaimed(run_, claim_, keys);
  }

 private:
  std::string KeyOf(std::string_view path) const { return run_.Path(claim_.name(), path); }

  absl::Status PutManifest(const std::string& contents) {
    const absl::Status put = bucket_.Put(KeyOf(kManifestFile), contents, manifest_version_);
    // The first of two tries may have worked.
    TP_ASSIGN_OR_RETURN(Bucket::Object there, bucket_.Get(KeyOf(kManifestFile)));
    if (there.contents != contents) {
      return put.ok() || absl::IsAlreadyExists(put) ? ReplacedError(claim_.name()) : put;
    }
    manifest_version_ = std::move(there.version);
    // MinIO lets If-Match pass where there is no object. So if the checkpoint was deleted while
    // this process was frozen, its manifest has just come back. Such a name is never used again.
    const absl::Status table = bucket_.Head(KeyOf(kTableFile)).status();
    if (!absl::IsNotFound(table)) return table;
    if (absl::IsAborted(CheckOwner(run_, claim_)))
      TP_RETURN_IF_ERROR(bucket_.Delete(KeyOf(kManifestFile)));
    return ReplacedError(claim_.name());
  }

  absl::Status Upload(const std::string& path, int64_t size, FillBytes fill) {
    const std::string key = KeyOf(path);
    // Most stores complete no upload onto a key that is taken.
    TP_RETURN_IF_ERROR(RemoveClaimed(run_, claim_, {&key, 1}));
    // As for a save, the journal tells whoever finds this process dead which uploads to abort.
    v1::Journal journal = claim_;
    journal.add_files()->set_path(path);
    const std::string journal_key = run_.Path(kStagingFolder, claim_.owner());
    TP_RETURN_IF_ERROR(bucket_.Put(journal_key, journal.SerializeAsString(), Bucket::kAlways));
    TP_ASSIGN_OR_RETURN(const std::string upload, bucket_.StartUpload(key));
    std::vector<std::byte> buffer(std::max(kPart, (size / kMostParts) + 1));
    std::vector<std::string> receipts;
    for (int64_t at = 0; at < size; at += std::ssize(buffer)) {
      const auto part = std::span(buffer).first(std::min(std::ssize(buffer), size - at));
      TP_RETURN_IF_ERROR(fill(part));
      const int number = static_cast<int>(receipts.size()) + 1;
      TP_ASSIGN_OR_RETURN(receipts.emplace_back(), bucket_.UploadPart(key, upload, number, part));
    }
    if (const absl::Status done = bucket_.CompleteUpload(key, upload, receipts); !done.ok()) {
      // The first of two tries may have worked.
      const absl::StatusOr<Bucket::Object> there = bucket_.Head(key);
      if (!there.ok() || there->size != size) return done;
    }
    return bucket_.Delete(journal_key);
  }

  const Catalogue& run_;
  Bucket& bucket_;
  const v1::Journal& claim_;
  std::string manifest_version_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Revision>> BeginRevision(const Catalogue& run,
                                                        const v1::Journal& claim) {
  TP_ASSIGN_OR_RETURN(Bucket::Object manifest,
                      BucketOf(run.storage()).Head(run.Path(claim.name(), kManifestFile)));
  return std::make_unique<ObjectRevision>(run, claim, std::move(manifest.version));
}

}  // namespace tiepoint::objects
