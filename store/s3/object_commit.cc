// How a checkpoint comes to be in an object store, which cannot rename.
//
// 1. Take a lease under a fresh id. Write a journal of the tensor files, start a multipart upload
//    for each under its final key, and write a second journal that has the uploads. Nothing shows
//    yet, and jobs that race for the name each have their own uploads.
// 2. The writers upload parts.
// 3. Write a journal of the side files and the manifest, and start their uploads. Each journal has
//    a key of its own, as stores limit how often one key is written.
// 4. Claim the name with a conditional put, and see that nothing lies under it.
// 5. Complete all uploads but the manifest's.
// 6. Claim a sequence number, and complete the manifest's upload. This is the commit.
// 7. Remove the claim, the journals and the lease.
//
// Every object thus comes from an upload that the claim names, and aborting those fences an attempt
// for good, even one that was only frozen. Whoever finds a claim without a live lease takes it
// over, aborts its uploads and, unless the manifest is there, removes its files.
//
// A removal cannot be fenced like that, so a name whose claim was taken from somebody who may only
// be frozen is never used again: later saves are stored under a suffix (naming.h). Such a save also
// claims the name that is to lead to it.
//
// To delete: claim the name with a list of the files, and remove the manifest. From there it is an
// interrupted commit, and is undone as one.

#include "store/s3/object_commit.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/catalogue/own_files.h"
#include "store/names.h"
#include "store/s3/bucket.h"
#include "store/s3/name_claim.h"
#include "store/s3/object_revision.h"
#include "store/s3/object_storage.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace objects {
namespace {

class ObjectAttempt : public Attempt {
 public:
  ObjectAttempt(const Catalogue& run, CommitRequest request)
      : Attempt(run, std::move(request)), bucket_(BucketOf(storage_)) {
    journal_.set_owner(id_);
  }

  // What fails here is left to whoever next finds the lease gone.
  ~ObjectAttempt() override {
    if (lease_ == nullptr || (!committed_ && !AbortUploads(run_, journal_).ok())) return;
    if (!all_uploads_known_) return;
    ParallelFor(journal_keys_.size(), kRequestsAtOnce, [&](size_t i, int) {
      return bucket_.Delete(journal_keys_[i]);
    }).IgnoreError();
  }

  absl::Status Begin(const FilePlan& plan) {
    TP_RETURN_IF_ERROR(CheckFit(run_));
    if (const absl::Status cleared = ClearDeadAttempts(run_); !cleared.ok()) {
      run_.Warn("dead attempts",
                absl::StrCat("could not clear up after earlier saves: ", cleared.message()));
    }
    TP_ASSIGN_OR_RETURN(destination_, ChooseDestination(run_, request_));
    // Whoever has the claim may be frozen in the middle of a removal.
    TP_ASSIGN_OR_RETURN(const FileStatus claim, storage_.Stat(run_.Path(kNameFolder, name())));
    if (claim.kind != FileStatus::Kind::kAbsent) {
      TP_ASSIGN_OR_RETURN(destination_, AliasFor(run_, request_.name, NumberIn(name()) + 1));
    }
    journal_.set_name(name());
    for (const PlannedFile& file : plan.files) journal_.add_files()->set_path(file.path);
    TP_RETURN_IF_ERROR(CheckIsFree());
    TP_ASSIGN_OR_RETURN(lease_, storage_.TakeLease(run_.Path(kLeaseFolder, id_)));
    TP_RETURN_IF_ERROR(StartUploads(0, ".tensors"));
    for (int i = 0; i < journal_.files_size(); ++i) {
      files_.push_back({KeyOf(i), plan.files[i].size, journal_.files(i).upload()});
    }
    return WriteJournal("", journal_);
  }

  std::string folder() const override { return run_.Path(name()); }

  absl::StatusOr<v1::Checkpoint> Commit(Contents contents) override {
    if (destination_.takes_name.empty()) return CommitStored(std::move(contents));
    v1::Journal leading;
    leading.set_owner(id_);
    leading.set_name(request_.name);
    absl::Status status = Claim(run_, leading);
    if (status.ok()) status = ChooseDestination(run_, request_).status();
    if (status.ok())
      status = bucket_.Put(run_.Path(kAliasFolder, request_.name), "", Bucket::kAlways);
    absl::StatusOr<v1::Checkpoint> committed =
        status.ok() ? CommitStored(std::move(contents)) : status;
    Release(run_, leading, /*undo=*/false).IgnoreError();
    return committed;
  }

 private:
  const std::string& name() const { return destination_.stored_name; }

  absl::StatusOr<v1::Checkpoint> CommitStored(Contents contents) {
    const int first = journal_.files_size();
    for (const auto& [path, bytes] : contents.side_files) journal_.add_files()->set_path(path);
    journal_.add_files()->set_path(kManifestFile);
    TP_RETURN_IF_ERROR(StartUploads(first, ".rest"));

    absl::Status status = Claim(run_, journal_);
    if (status.ok()) status = CheckIsNotAliased();
    if (status.ok()) status = CheckIsFree();
    if (!status.ok()) {
      // Whatever lies there is not ours to remove.
      Release(run_, journal_, /*undo=*/false).IgnoreError();
      return status;
    }
    const absl::StatusOr<std::string> text = CompleteFiles(contents, first);
    status = text.ok() ? Send(journal_.files_size() - 1, *text) : text.status();
    const absl::Status released = Release(run_, journal_, /*undo=*/!status.ok());
    if (!status.ok() && text.ok()) status = Reconsider(status, released);
    TP_RETURN_IF_ERROR(status);
    committed_ = true;
    return Summarise(std::move(contents.manifest), destination_);
  }
  std::string KeyOf(int file) const { return run_.Path(name(), journal_.files(file).path()); }

  absl::Status CheckIsNotAliased() const {
    TP_ASSIGN_OR_RETURN(const FileStatus alias, storage_.Stat(run_.Path(kAliasFolder, name())));
    if (alias.kind == FileStatus::Kind::kAbsent) return absl::OkStatus();
    TP_RETURN_IF_ERROR(ChooseDestination(run_, request_).status());
    return absl::AbortedError(absl::StrCat("a process that may still be alive was changing ",
                                           Quote(name()), "; save it again"));
  }

  // What pruning has left of users' objects may stay beside the checkpoint's own.
  absl::Status CheckIsFree() const {
    TP_ASSIGN_OR_RETURN(const Bucket::Tree there, bucket_.ListTree(run_.Path(name())));
    if (there.empty()) return absl::OkStatus();
    TP_ASSIGN_OR_RETURN(bool is_free, storage_.Exists(run_.Path(kLeftoverFolder, name())));
    is_free &= !there.objects.contains(std::string(kManifestFile));
    for (int file = 0; is_free && file < journal_.files_size(); ++file)
      is_free = absl::IsNotFound(bucket_.Head(KeyOf(file)).status());
    if (is_free) return absl::OkStatus();
    return NameTakenError(run_, name(),
                          "an object store cannot overwrite, so choose another name, or remove it");
  }

  absl::Status WriteJournal(std::string_view suffix, const v1::Journal& journal) {
    journal_keys_.push_back(run_.Path(kStagingFolder, absl::StrCat(id_, suffix)));
    return bucket_.Put(journal_keys_.back(), journal.SerializeAsString(), Bucket::kAlways);
  }

  absl::Status StartUploads(int first, std::string_view suffix) {
    // It says whose uploads to look for, should this die before it has recorded them.
    v1::Journal planned = journal_;
    planned.mutable_files()->DeleteSubrange(0, first);
    TP_RETURN_IF_ERROR(WriteJournal(suffix, planned));
    all_uploads_known_ = false;
    TP_RETURN_IF_ERROR(ParallelFor(
        journal_.files_size() - first, kRequestsAtOnce, [&](size_t i, int) -> absl::Status {
          const int file = first + static_cast<int>(i);
          TP_ASSIGN_OR_RETURN(const std::string upload, bucket_.StartUpload(KeyOf(file)));
          journal_.mutable_files(file)->set_upload(upload);
          return absl::OkStatus();
        }));
    all_uploads_known_ = true;
    return absl::OkStatus();
  }

  // Step 5. Returns the text of the manifest.
  absl::StatusOr<std::string> CompleteFiles(Contents& contents, int first_side_file) {
    TP_RETURN_IF_ERROR(ParallelFor(journal_.files_size() - 1, kRequestsAtOnce, [&](size_t i, int) {
      const int file = static_cast<int>(i);
      if (file < first_side_file) return Complete(file, contents.receipts[i], files_[i].size);
      return Send(file, contents.side_files.at(journal_.files(file).path()));
    }));
    // A pin outlives objects that were removed by hand, and is not meant for their successor.
    const std::string pin = run_.Path(kPinFolder, name());
    TP_RETURN_IF_ERROR(RemoveClaimed(run_, journal_, {&pin, 1}));
    return Stamp(contents.manifest, destination_);
  }

  absl::Status Send(int file, std::string_view contents) {
    constexpr size_t kPart = 64 << 20;
    std::vector<std::string> receipts;
    for (size_t at = 0; at == 0 || at < contents.size(); at += kPart) {
      TP_ASSIGN_OR_RETURN(receipts.emplace_back(),
                          bucket_.UploadPart(KeyOf(file), journal_.files(file).upload(),
                                             static_cast<int>(at / kPart) + 1,
                                             std::as_bytes(std::span(contents.substr(at, kPart)))));
    }
    return Complete(file, receipts, std::ssize(contents));
  }

  absl::Status Complete(int file, std::span<const std::string> receipts, int64_t size) {
    const absl::Status status =
        bucket_.CompleteUpload(KeyOf(file), journal_.files(file).upload(), receipts);
    if (status.ok() || file == journal_.files_size() - 1) return status;
    // The first of two tries may have worked. If the object is a successor's instead, that one has
    // aborted our manifest's upload.
    const absl::StatusOr<Bucket::Object> there = bucket_.Head(KeyOf(file));
    return there.ok() && there->size == size ? absl::OkStatus() : status;
  }

  // The manifest may have appeared although its upload seemed to fail.
  absl::Status Reconsider(const absl::Status& failure, const absl::Status& undone) const {
    const absl::StatusOr<std::optional<Listed>> found = run_.FindStored(name());
    if (found.ok() && *found && (*found)->summary.manifest().id() == id_) return absl::OkStatus();
    if (found.ok() && undone.ok()) return failure;
    return OutcomeUnknownError(absl::StrCat(
        "checkpoint ", Quote(name()),
        " may or may not have been committed; list the run to see: ", failure.message()));
  }

  Bucket& bucket_;
  Destination destination_;
  std::vector<std::string> journal_keys_;
  v1::Journal journal_;
  std::unique_ptr<Lease> lease_;
  bool all_uploads_known_ = true;
  bool committed_ = false;
};

// Calls work(id) under a lease of that id.
absl::Status WithLease(const Catalogue& run,
                       absl::FunctionRef<absl::Status(const std::string&)> work) {
  const std::string id = RandomId();
  TP_ASSIGN_OR_RETURN(const auto lease, run.storage().TakeLease(run.Path(kLeaseFolder, id)));
  return work(id);
}

// Calls work(journal) while it has the claim on the journal's name.
absl::Status WithClaim(const Catalogue& run, v1::Journal journal,
                       absl::FunctionRef<absl::Status(const v1::Journal&)> work) {
  return WithLease(run, [&](const std::string& id) {
    journal.set_owner(id);
    absl::Status status = Claim(run, journal);
    if (status.ok()) status = work(journal);
    status.Update(Release(run, journal, /*undo=*/true));
    return status;
  });
}

absl::Status RemoveTree(const Catalogue& run, const v1::Journal& claim, const std::string& folder) {
  TP_ASSIGN_OR_RETURN(const Bucket::Tree tree, BucketOf(run.storage()).ListTree(folder));
  for (const std::string& name : tree.skipped) {
    TP_RETURN_IF_ERROR(RemoveTree(run, claim, JoinPath(folder, name)));
  }
  std::vector<std::string> keys;
  keys.reserve(tree.objects.size());
  for (const auto& [key, object] : tree.objects) keys.push_back(JoinPath(folder, key));
  return RemoveClaimed(run, claim, keys);
}

absl::StatusOr<Listed> GetStored(const Catalogue& run, const std::string& name) {
  TP_ASSIGN_OR_RETURN(std::optional<Listed> found, run.FindStored(name));
  if (found) return *std::move(found);
  return absl::NotFoundError(absl::StrCat("checkpoint ", Quote(name), " has just been removed"));
}

// A journal is named for its lease, which a dot and more may follow.
std::string LeaseOf(const Catalogue& run, std::string_view journal) {
  return run.Path(kLeaseFolder, journal.substr(0, journal.find('.')));
}

// The names of the journals and leases of live attempts, and of those that dead ones have left.
absl::Status SortAttempts(const Catalogue& run, std::set<std::string>& live,
                          std::set<std::string>& dead) {
  for (const std::string_view folder : {kStagingFolder, kLeaseFolder}) {
    TP_ASSIGN_OR_RETURN(const auto ids, run.storage().List(run.Path(folder)));
    for (const std::string& id : ids) {
      TP_ASSIGN_OR_RETURN(const bool leased, run.storage().IsLeased(LeaseOf(run, id)));
      (leased ? live : dead).insert(id);
    }
  }
  return absl::OkStatus();
}

absl::Status ClearJournal(const Catalogue& run, const std::string& id) {
  Bucket& bucket = BucketOf(run.storage());
  const std::string key = run.Path(kStagingFolder, id);
  absl::StatusOr<v1::Journal> journal = ReadJournal(run, key);
  if (absl::IsNotFound(journal.status())) return absl::OkStatus();
  TP_RETURN_IF_ERROR(journal.status());
  TP_RETURN_IF_ERROR(AbortUploads(run, *journal));

  // It may have died between starting uploads and recording them in a journal or a claim. Those
  // have no parts.
  v1::Journal strays;
  strays.set_name(journal->name());
  for (const v1::Journal::File& file : journal->files()) {
    if (!file.upload().empty()) continue;
    TP_ASSIGN_OR_RETURN(const auto uploads,
                        bucket.ListUploads(run.Path(journal->name(), file.path())));
    for (const std::string& upload : uploads) (*strays.add_files() = file).set_upload(upload);
  }
  if (strays.files_size() > 0) {
    // An attempt has its lease before its uploads, so with no lease alive now these are nobody's.
    std::set<std::string> live;
    std::set<std::string> dead;
    TP_RETURN_IF_ERROR(SortAttempts(run, live, dead));
    if (!live.empty()) return absl::OkStatus();
    TP_RETURN_IF_ERROR(AbortUploads(run, strays));
  }
  return bucket.Delete(key);
}

}  // namespace

}  // namespace objects

absl::StatusOr<std::unique_ptr<Attempt>> ObjectCommit::Begin(const Catalogue& run,
                                                             CommitRequest request,
                                                             const FilePlan& plan) const {
  auto attempt = std::make_unique<objects::ObjectAttempt>(run, std::move(request));
  TP_RETURN_IF_ERROR(attempt->Begin(plan));
  return attempt;
}

absl::Status ObjectCommit::Fence(const Catalogue& run, std::string_view name,
                                 std::string_view attempt) const {
  // An upload that the journal lacks now will come too late: it could only be completed after the
  // tensor files', which are aborted here unless the claim has been made.
  const absl::StatusOr<v1::Journal> journal =
      objects::ReadJournal(run, run.Path(kStagingFolder, attempt));
  if (!absl::IsNotFound(journal.status())) {
    TP_RETURN_IF_ERROR(journal.status());
    TP_RETURN_IF_ERROR(objects::AbortUploads(run, *journal));
  }
  return objects::WithLease(run, [&](const std::string& id) {
    if (journal.ok() && journal->name() != name)
      TP_RETURN_IF_ERROR(objects::ResolveClaim(run, journal->name(), id, attempt).status());
    return objects::ResolveClaim(run, name, id, attempt).status();
  });
}

absl::Status ObjectCommit::ClearDead(const Catalogue& run) const {
  // A lease goes only after its claims, for which it tells whether their owner may be frozen.
  std::set<std::string> live;
  std::set<std::string> dead;
  TP_RETURN_IF_ERROR(objects::SortAttempts(run, live, dead));
  TP_ASSIGN_OR_RETURN(const auto names, run.storage().List(run.Path(kNameFolder)));
  absl::Status status;
  for (const std::string& name : names) {
    status.Update(objects::WithLease(
        run, [&](const std::string& id) { return objects::ResolveClaim(run, name, id).status(); }));
  }
  TP_RETURN_IF_ERROR(status);
  for (const std::string& id : dead) {
    status.Update(objects::ClearJournal(run, id));
    status.Update(BucketOf(run.storage()).Delete(objects::LeaseOf(run, id)));
  }
  return status;
}

absl::Status ObjectCommit::Unlist(const Catalogue& run, const Listed& checkpoint,
                                  Removal removal) const {
  const std::string& name = checkpoint.summary.stored_name();
  v1::Journal journal;
  journal.set_name(name);
  const v1::Manifest& listed = checkpoint.summary.manifest();
  OwnFiles own;
  if (removal == Removal::kPrune) {
    TP_ASSIGN_OR_RETURN(own, OwnFiles::Find(run.storage(), run.Path(name), listed));
    for (const std::string& path : own.intact) journal.add_files()->set_path(path);
    TP_ASSIGN_OR_RETURN(const Bucket::Tree tree, BucketOf(run.storage()).ListTree(run.Path(name)));
    if (tree.objects.size() > own.intact.size() + 1 || !tree.skipped.empty())
      TP_RETURN_IF_ERROR(
          BucketOf(run.storage()).Put(run.Path(kLeftoverFolder, name), "", Bucket::kAlways));
  } else {
    for (const v1::StoredFile& file : listed.files()) journal.add_files()->set_path(file.path());
  }
  return objects::WithClaim(run, std::move(journal), [&](const v1::Journal& claim) -> absl::Status {
    TP_ASSIGN_OR_RETURN(const Listed found, objects::GetStored(run, name));
    TP_RETURN_IF_ERROR(CheckMayGo(run, found, FingerprintOf(listed.id()), removal));
    const std::string manifest = run.Path(name, kManifestFile);
    TP_RETURN_IF_ERROR(objects::RemoveClaimed(run, claim, {&manifest, 1}));
    WarnOfChangedFiles(run, name, own);
    // Also what the manifest does not list, or cannot be read to list.
    return removal == Removal::kDelete ? objects::RemoveTree(run, claim, run.Path(name))
                                       : absl::OkStatus();
  });
}

absl::Status ObjectCommit::SetPinned(const Catalogue& run, const Listed& checkpoint,
                                     bool pinned) const {
  const std::string& name = checkpoint.summary.stored_name();
  v1::Journal journal;
  journal.set_name(name);
  return objects::WithClaim(run, std::move(journal), [&](const v1::Journal&) -> absl::Status {
    TP_ASSIGN_OR_RETURN(const Listed found, objects::GetStored(run, name));
    return WritePin(run, found, pinned);
  });
}

absl::Status ObjectCommit::Revise(const Catalogue& run, const Listed& checkpoint,
                                  absl::FunctionRef<absl::Status(Revision&)> change) const {
  TP_RETURN_IF_ERROR(CheckFit(run));
  v1::Journal journal;
  journal.set_name(checkpoint.summary.stored_name());
  return objects::WithClaim(run, std::move(journal), [&](const v1::Journal& claim) -> absl::Status {
    TP_ASSIGN_OR_RETURN(const auto revision, objects::BeginRevision(run, claim));
    TP_ASSIGN_OR_RETURN(const Listed found, objects::GetStored(run, claim.name()));
    TP_RETURN_IF_ERROR(DamageOf(found.summary));
    if (found.manifest().id() != checkpoint.manifest().id()) return ReplacedError(claim.name());
    return change(*revision);
  });
}

const ObjectCommit& ObjectCommit::Get() {
  static const auto* const protocol = new ObjectCommit;
  return *protocol;
}

}  // namespace tiepoint
