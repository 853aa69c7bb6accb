#include "copy/copy.h"

#include <cstdint>
#include <filesystem>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/posix.h"
#include "base/status_macros.h"
#include "base/warnings.h"
#include "client/load/checkpoint_reader.h"
#include "client/save/prepared_save.h"
#include "convert/save_alone.h"
#include "copy/copy_source.h"
#include "store/catalogue/amend.h"
#include "store/format/verify.h"
#include "store/names.h"
#include "store/open_storage.h"

namespace tiepoint {
namespace {

// A save of one rank, whose attached files are all the files of `source`.
absl::StatusOr<Info> SaveCopy(const std::string& target, const ConnectOptions& connect,
                              const CheckpointReader& source, const v1::ListFilesResponse& listed,
                              v1::Save request, const Progress& progress) {
  const CopySource files(source, listed);
  PreparedSave save{std::move(request)};
  save.request.set_umask(Umask());
  *save.request.mutable_withheld() = listed.withheld();
  TP_ASSIGN_OR_RETURN(save.declaration, Declaration::OfFiles(files.files()));

  absl::StatusOr<Info> info = SaveAlone(target, connect, save, files.size(),
                                        [&] { return progress(files.bytes_read(), files.size()); });
  if (!absl::IsDataLoss(info.status()) && !absl::IsNotFound(info.status())) return info;
  // This names the tensors, or finds that the source has been replaced.
  TP_RETURN_IF_ERROR(Verify(source.stored(), progress));
  if (listed.added().empty()) return info;
  return absl::AbortedError(
      absl::StrCat("a file was changed during the copy; copy it again: ", info.status().message()));
}

}  // namespace

std::string RunIdOfCopy(const v1::Manifest& manifest, const std::string& path) {
  return manifest.run_id().empty()
             ? FingerprintOf(std::filesystem::path(path).parent_path().native())
             : manifest.run_id();
}

v1::Save CopyRequestFor(const Checkpoint& source, const std::string& name) {
  v1::Save request;
  request.set_name(name);
  v1::Manifest& manifest = *request.mutable_copy_of() =
      CheckpointReader::Of(source).stored().manifest();
  manifest.set_run_id(RunIdOfCopy(manifest, source.info().path));
  manifest.mutable_copy()->set_mirrored(false);
  // If the source's run has only derived that it diverged, the copy's manifest records that.
  if (manifest.has_divergence() || source.info().diverged.empty()) return request;
  for (const TensorName& one : source.info().diverged) {
    v1::NanReport::Parameter& tensor = *manifest.mutable_divergence()->add_tensors();
    tensor.set_part(one.part);
    tensor.set_name(one.name);
  }
  return request;
}

absl::StatusOr<Info> Copy(const Checkpoint& source, const std::string& target, v1::Save request,
                          const ConnectOptions& connect, const Progress& progress) {
  TP_RETURN_IF_ERROR(CheckName("checkpoint", request.name()));
  const CheckpointReader& reader = CheckpointReader::Of(source);
  TP_ASSIGN_OR_RETURN(const v1::ListFilesResponse listed, reader.ListFiles());
  TP_ASSIGN_OR_RETURN(Info info,
                      SaveCopy(target, connect, reader, listed, std::move(request), progress));
  if (!listed.left_out().empty())
    OncePerTopic(connect.on_warning)("", DescribeLeftOut(source, listed));
  return info;
}

absl::StatusOr<Info> Copy(const Checkpoint& source, const std::string& target,
                          const std::string& name, const ConnectOptions& connect, bool overwrite,
                          const Progress& progress) {
  v1::Save request = CopyRequestFor(source, name);
  request.set_overwrite(overwrite);
  return Copy(source, target, std::move(request), connect, progress);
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
