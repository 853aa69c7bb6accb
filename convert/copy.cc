#include "convert/copy.h"

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/embedded/bootstrap.h"
#include "client/load/checkpoint_reader.h"
#include "client/run/follower.h"
#include "client/run/run_backend.h"
#include "client/save/prepared_save.h"
#include "convert/copy_source.h"
#include "convert/new_folders.h"
#include "google/protobuf/util/time_util.h"
#include "tiepoint/shard/errors.h"
#include "store/catalogue/amend.h"
#include "store/catalogue/listed.h"
#include "store/catalogue/own_files.h"
#include "store/catalogue/retention.h"
#include "store/format/verify.h"
#include "store/names.h"
#include "store/open_storage.h"

namespace tiepoint {
namespace {

namespace fs = std::filesystem;

// A slow mirror must not fill the trainer's disk.
constexpr int kHeldForMirror = 2;
// Leaves room for a number after a name.
constexpr size_t kLongestStem = 220;

void WarnOfOthersFiles(const CheckpointReader& source, const ConnectOptions& connect) {
  const OwnPaths own(source.stored().manifest());
  const fs::path top = source.info().path;
  std::vector<std::string> others;
  for (const std::string& folder : own.folders) {
    std::error_code error;
    for (fs::directory_iterator at(top / folder, error), end; !error && at != end;
         at.increment(error)) {
      const std::string path = JoinPath(folder, at->path().filename().native());
      if (path != kManifestFile && !own.files.contains(path) && !own.folders.contains(path))
        others.push_back(Quote(path));
    }
  }
  if (others.empty()) return;
  OncePerTopic(connect.on_warning)(
      "", absl::StrCat("the copy lacks ", FormatList(others), ", which somebody has put into ",
                       Quote(top.native()), " since the save"));
}

// Without an id, a commit of release 1 would pass for one of the target's own.
std::string RunIdOf(const v1::Manifest& manifest, const fs::path& path) {
  return manifest.run_id().empty() ? FingerprintOf(path.parent_path().native()) : manifest.run_id();
}

void WarnOfAmendments(const std::vector<v1::Checkpoint>& sources,
                      const std::vector<v1::Checkpoint>& copies, const WarningSink& warn) {
  std::map<std::string_view, const v1::Checkpoint*> by_name;
  for (const v1::Checkpoint& source : sources) by_name[source.name()] = &source;
  for (const v1::Checkpoint& copy : copies) {
    const auto found = by_name.find(copy.name());
    if (found == by_name.end() || !Listed{.summary = copy}.IsMirrored()) continue;
    const v1::Checkpoint& source = *found->second;
    if (source.manifest().time() != copy.manifest().time() ||
        std::ranges::equal(source.manifest().files(), copy.manifest().files(), {},
                           &v1::StoredFile::checksum, &v1::StoredFile::checksum)) {
      continue;
    }
    warn(copy.path(), absl::StrCat(Quote(source.path()), " and its copy ", Quote(copy.path()),
                                   " differ by an amendment, which a mirror does not carry over"));
  }
}

struct CopyOptions {
  bool overwrite = false;
  // Of a mirror.
  std::optional<v1::Retention> retention;
};

// A save of one rank, whose attached files are all the files of `source`.
absl::StatusOr<Info> SaveCopy(Session& session, const CheckpointReader& source,
                              const std::string& name, const CopyOptions& options,
                              const Progress& progress) {
  TP_RETURN_IF_ERROR(session.Require(v1::CAPABILITY_COPIES, "a copy"));
  const CopySource files(source);
  PreparedSave save;
  TP_ASSIGN_OR_RETURN(save.declaration, Declaration::OfFiles(files.files()));
  save.request.set_name(name);
  save.request.set_overwrite(options.overwrite);
  v1::Manifest& manifest = *save.request.mutable_copy_of() = source.stored().manifest();
  manifest.set_run_id(RunIdOf(manifest, source.info().path));
  manifest.mutable_copy()->set_mirrored(options.retention.has_value());
  if (options.retention) {
    *save.request.mutable_retention() = *options.retention;
    manifest.set_name(name);
  }
  absl::Status stopped;
  const auto interrupted = [&] {
    stopped.Update(progress(files.bytes_read(), source.info().size));
    return !stopped.ok();
  };
  absl::StatusOr<Info> info = save.Run(session, {.interrupted = interrupted});
  if (absl::IsCancelled(info.status())) TP_RETURN_IF_ERROR(stopped);
  // This names the tensors, or finds that the source has been replaced.
  if (absl::IsDataLoss(info.status()) || absl::IsNotFound(info.status()))
    TP_RETURN_IF_ERROR(Verify(source.stored(), progress));
  return info;
}

absl::StatusOr<Info> CopyTo(const std::string& target, const ConnectOptions& connect,
                            const Checkpoint& source, const std::string& name,
                            const CopyOptions& options, const Progress& progress) {
  TP_RETURN_IF_ERROR(CheckName("checkpoint", name));
  absl::Cleanup clear = [folders = NewFolders::OfRun(target)] { folders.RemoveIfEmpty(); };
  const JobOptions job{.connect = connect};
  TP_ASSIGN_OR_RETURN(Bootstrap bootstrap, Bootstrap::Connect(target, job));
  TP_ASSIGN_OR_RETURN(const auto session, bootstrap.Join(job));
  const CheckpointReader& reader = CheckpointReader::Of(source);
  absl::StatusOr<Info> info = SaveCopy(*session, reader, name, options, progress);
  session->Leave();
  if (!info.ok()) return info;
  std::move(clear).Cancel();
  WarnOfOthersFiles(reader, connect);
  return info;
}

class RunMirror : public Mirror {
 public:
  RunMirror(std::shared_ptr<RunBackend> from, Follower::Options options,
            std::shared_ptr<RunBackend> to, std::string target, ConnectOptions connect)
      : from_(std::move(from)),
        to_(std::move(to)),
        target_(std::move(target)),
        connect_(std::move(connect)),
        retention_(options.wanted),
        follower_(from_, std::move(options)) {}

  absl::StatusOr<Info> CopyNext(const WaitOptions& wait, const Progress& progress) override {
    for (;;) {
      TP_ASSIGN_OR_RETURN(const Checkpoint next, follower_.Next(wait));
      const Info& info = next.info();
      const RetryScope retries({.timeout = connect_.timeout});
      const Listed there{.summary = to_->Get(info.name).value_or(v1::Checkpoint())};
      // Somebody has copied it already.
      if (there.summary.has_manifest() && ToInfo(there.summary).time == info.time) continue;
      absl::StatusOr<Info> copy = CopyOver(there, next, progress);
      if (copy.ok()) {
        WarnOfAmendments(from_->List().value_or(std::vector<v1::Checkpoint>()),
                         to_->List().value_or(std::vector<v1::Checkpoint>()), to_->warn());
      }
      const bool is_lost = KindOf(copy.status()) == ErrorKind::kNone &&
                           (absl::IsDataLoss(copy.status()) || absl::IsNotFound(copy.status()));
      if (!is_lost) return copy;
      to_->warn()(info.id, absl::StrCat("skipped a commit: ", copy.status().message()));
    }
  }

 private:
  // `there` is what has the name of `next` in the target, if anything has.
  absl::StatusOr<Info> CopyOver(const Listed& there, const Checkpoint& next,
                                const Progress& progress) const {
    const Info& info = next.info();
    if (!there.IsMirrored())
      return CopyTo(target_, connect_, next, info.name, {false, retention_}, progress);
    // The source has been overwritten since. Nothing but a mirror's copy from it gives way.
    if (there.summary.manifest().run_id() !=
        RunIdOf(CheckpointReader::Of(next).stored().manifest(), info.path)) {
      return absl::AlreadyExistsError(absl::StrCat(
          Quote(there.summary.path()),
          " is the copy of another run's checkpoint; give each run a mirror of its own"));
    }
    if (!there.summary.pinned()) {
      absl::StatusOr<Info> copy =
          CopyTo(target_, connect_, next, info.name, {true, retention_}, progress);
      if (!absl::IsAlreadyExists(copy.status())) return copy;
    }
    // An error would end the backup of all later commits too.
    std::string name = info.name.substr(0, kLongestStem);
    while (!IsUtf8(name)) name.pop_back();
    absl::StrAppend(&name, "-commit-", info.sequence);
    TP_ASSIGN_OR_RETURN(Info copy,
                        CopyTo(target_, connect_, next, name, {false, retention_}, progress));
    to_->warn()(copy.path,
                absl::StrCat(Quote(info.path), " has been saved again, and its older copy ",
                             there.summary.pinned() ? "is pinned" : "cannot be overwritten",
                             ", so the new one is ", Quote(copy.path)));
    return copy;
  }

  const std::shared_ptr<RunBackend> from_;
  const std::shared_ptr<RunBackend> to_;
  const std::string target_;
  const ConnectOptions connect_;
  const v1::Retention retention_;
  Follower follower_;
};

}  // namespace

absl::StatusOr<Info> Copy(const Checkpoint& source, const std::string& target,
                          const std::string& name, const ConnectOptions& connect, bool overwrite,
                          const Progress& progress) {
  return CopyTo(target, connect, source, name, {overwrite}, progress);
}

absl::StatusOr<std::unique_ptr<Mirror>> Mirror::Between(const std::string& source,
                                                        const std::string& target,
                                                        const ConnectOptions& connect,
                                                        const v1::Retention& retention) {
  TP_RETURN_IF_ERROR(CheckRetention(retention));
  TP_ASSIGN_OR_RETURN(auto from, MakeBackend(source, connect));
  TP_ASSIGN_OR_RETURN(auto to, MakeBackend(target, connect));
  const RetryScope retries({.timeout = connect.timeout});
  TP_ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> sources, from->List());
  TP_ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> copies, to->List());
  if (source == target ||
      (!sources.empty() && !copies.empty() && sources[0].path() == copies[0].path()))
    return absl::InvalidArgumentError("a run cannot be its own mirror");
  std::set<std::string> run_ids;
  for (const v1::Checkpoint& one : sources) run_ids.insert(RunIdOf(one.manifest(), one.path()));
  Follower::Options options{.hold = kHeldForMirror, .wanted = retention};
  for (const v1::Checkpoint& copy : copies) {
    if (Listed{.summary = copy}.IsMirrored() && run_ids.contains(copy.manifest().run_id()))
      options.after = copy.manifest();
  }
  WarnOfAmendments(sources, copies, to->warn());
  return std::make_unique<RunMirror>(std::move(from), std::move(options), std::move(to), target,
                                     connect);
}

absl::StatusOr<std::vector<std::string>> AmendIn(const std::string& folder, std::string_view name,
                                                 const ConnectOptions& connect) {
  if (folder.find("://") != std::string::npos) {
    return absl::InvalidArgumentError(
        "only a checkpoint in a folder can be amended; give its path, or amend a copy and copy "
        "that back");
  }
  TP_ASSIGN_OR_RETURN(auto storage, OpenStorage(folder));
  return Amend(Catalogue(std::move(storage), "").WithWarnings(OncePerTopic(connect.on_warning)),
               name);
}

}  // namespace tiepoint
