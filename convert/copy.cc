#include "convert/copy.h"

#include <algorithm>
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
#include "shard/errors.h"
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

void WarnIfAmendedSince(const v1::Checkpoint& source, const v1::Checkpoint& copy,
                        const WarningSink& warn) {
  if (source.manifest().time() != copy.manifest().time() ||
      std::ranges::equal(source.manifest().files(), copy.manifest().files(), {},
                         &v1::StoredFile::checksum, &v1::StoredFile::checksum)) {
    return;
  }
  warn(copy.path(), absl::StrCat(Quote(source.path()), " and its copy ", Quote(copy.path()),
                                 " differ by an amendment, which a mirror does not carry over"));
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
  RunMirror(Follower follower, std::shared_ptr<RunBackend> run, std::string target,
            ConnectOptions connect, v1::Retention retention)
      : follower_(std::move(follower)),
        run_(std::move(run)),
        target_(std::move(target)),
        connect_(std::move(connect)),
        retention_(std::move(retention)) {}

  absl::StatusOr<Info> CopyNext(const WaitOptions& wait, const Progress& progress) override {
    for (;;) {
      TP_ASSIGN_OR_RETURN(const Checkpoint next, follower_.Next(wait));
      const Info& info = next.info();
      const RetryScope retries({.timeout = connect_.timeout});
      const Listed there{.summary = run_->Get(info.name).value_or(v1::Checkpoint())};
      // Somebody has copied it already.
      if (there.summary.has_manifest() && ToInfo(there.summary).time == info.time) continue;
      // The source has been overwritten since. Nothing but a mirror's copy from it gives way.
      const bool is_own = there.IsMirrored() &&
                          there.summary.manifest().run_id() ==
                              RunIdOf(CheckpointReader::Of(next).stored().manifest(), info.path);
      if (there.IsMirrored() && !is_own) {
        return absl::AlreadyExistsError(
            absl::StrCat(Quote(there.summary.path()),
                         " is the copy of another run's checkpoint; give each "
                         "run a mirror of its own"));
      }
      absl::StatusOr<Info> copy =
          CopyTo(target_, connect_, next, info.name, {is_own, retention_}, progress);
      const bool is_lost = KindOf(copy.status()) == ErrorKind::kNone &&
                           (absl::IsDataLoss(copy.status()) || absl::IsNotFound(copy.status()));
      if (!is_lost) return copy;
      run_->warn()(info.id, absl::StrCat("skipped a commit: ", copy.status().message()));
    }
  }

 private:
  Follower follower_;
  const std::shared_ptr<RunBackend> run_;
  const std::string target_;
  const ConnectOptions connect_;
  const v1::Retention retention_;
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
  std::map<std::string_view, const v1::Checkpoint*> by_name;
  for (const v1::Checkpoint& one : sources) {
    run_ids.insert(RunIdOf(one.manifest(), one.path()));
    by_name[one.name()] = &one;
  }
  Follower::Options options{.hold = kHeldForMirror, .wanted = retention};
  for (const v1::Checkpoint& copy : copies) {
    if (!Listed{.summary = copy}.IsMirrored()) continue;
    if (run_ids.contains(copy.manifest().run_id())) options.after = copy.manifest();
    if (const auto found = by_name.find(copy.name()); found != by_name.end())
      WarnIfAmendedSince(*found->second, copy, from->warn());
  }
  return std::make_unique<RunMirror>(Follower(std::move(from), std::move(options)), std::move(to),
                                     target, connect, retention);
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
