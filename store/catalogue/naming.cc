#include "store/catalogue/naming.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "store/catalogue/line.h"
#include "store/catalogue/own_files.h"
#include "store/names.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

using Kind = FileStatus::Kind;

absl::StatusOr<bool> Has(const Catalogue& run, const std::string& path) {
  TP_ASSIGN_OR_RETURN(const FileStatus status, run.storage().Stat(path));
  return status.kind != Kind::kAbsent;
}

absl::StatusOr<Destination> Beside(const Catalogue& run, const std::string& name,
                                   const v1::Manifest& manifest) {
  TP_ASSIGN_OR_RETURN(std::string stored, FreeNumberedName(run, name, manifest.sequence()));
  return Destination{std::move(stored)};
}

absl::StatusOr<Destination> InPlaceOf(const Catalogue& run, const CommitRequest& request,
                                      const v1::Manifest& manifest, Listed old, bool is_aliased) {
  const std::string& name = request.name;
  const bool has_folders = run.storage().traits().is_file_system;
  const std::string stored = old.summary.stored_name();
  const Destination replacing{stored, stored == name ? "" : name, /*replaces=*/true};
  const auto alias = [&] {
    return AliasFor(run, name, std::max(NumberIn(stored), old.manifest().sequence()) + 1);
  };
  if (!request.supersedes.empty()) return has_folders ? replacing : alias();

  if (old.summary.has_manifest() && !IsSound(old.summary)) {
    if (!has_folders || is_aliased) return alias();
    return Destination{.stored_name = name, .displaced = std::move(old)};
  }
  if (!request.overwrite || !has_folders) {
    return NameTakenError(
        run, name,
        absl::StrCat(has_folders
                         ? "choose another name, or ask to overwrite"
                         : "an object store cannot overwrite atomically, so choose another name",
                     ". To go on from an earlier checkpoint, first make that the latest with "
                     "`tiepoint rollback`"));
  }
  if (!manifest.divergence().tensors().empty()) return Beside(run, name, manifest);
  if (old.summary.pinned()) return PinnedError(name);
  return replacing;
}

// No checkpoint has the name, but something else may.
absl::StatusOr<Destination> InPlaceOfStranger(const Catalogue& run, const CommitRequest& request,
                                              const v1::Manifest& manifest) {
  const std::string& name = request.name;
  TP_ASSIGN_OR_RETURN(const FileStatus there, run.storage().Stat(run.Path(name)));
  if (there.kind == Kind::kAbsent) return Destination{name};
  bool gives_way = request.overwrite && request.replaces && there.kind == Kind::kLink;
  if (there.kind == Kind::kFolder) {
    TP_ASSIGN_OR_RETURN(const auto entries, run.storage().List(run.Path(name)));
    TP_ASSIGN_OR_RETURN(const bool is_leftover, Has(run, run.Path(kLeftoverFolder, name)));
    // A folder with a private folder is a run, and one with a manifest has just been committed.
    gives_way = !std::ranges::binary_search(entries, kPrivateFolder) &&
                !std::ranges::binary_search(entries, kManifestFile) &&
                (entries.empty() || is_leftover || (request.overwrite && request.replaces));
  }
  if (!gives_way) return NameTakenError(run, name, "choose another name, or remove it");
  if (request.replaces && !request.replaces->empty() && !manifest.divergence().tensors().empty())
    return Beside(run, name, manifest);
  return Destination{.stored_name = name, .replaces = true};
}

}  // namespace

absl::StatusOr<Destination> ChooseDestination(const Catalogue& run, const CommitRequest& request,
                                              const v1::Manifest& manifest) {
  TP_RETURN_IF_ERROR(CheckName("checkpoint", request.name));
  TP_ASSIGN_OR_RETURN(std::optional<Listed> old, run.Find(request.name));
  // Do not replace what cannot be read for a storage error: it may be a checkpoint that must stay.
  const absl::Status damage = old ? FromProto(old->summary.damage()) : absl::OkStatus();
  if (KindOf(damage) == ErrorKind::kStorage && (request.overwrite || !request.supersedes.empty()))
    return damage;
  if (!request.supersedes.empty() && (!old || old->manifest().id() != request.supersedes)) {
    return absl::AbortedError(
        absl::StrCat("checkpoint ", Quote(request.name), " has just been deleted or replaced"));
  }
  TP_ASSIGN_OR_RETURN(const bool is_aliased, Has(run, run.Path(kAliasFolder, request.name)));
  if (old) return InPlaceOf(run, request, manifest, *std::move(old), is_aliased);
  if (is_aliased) return AliasFor(run, request.name, 0);
  // An object store looks for strangers once it has claimed the name.
  if (!run.storage().traits().is_file_system) return Destination{request.name};
  return InPlaceOfStranger(run, request, manifest);
}

absl::StatusOr<Destination> AliasFor(const Catalogue& run, const std::string& name,
                                     int64_t number) {
  TP_ASSIGN_OR_RETURN(const Lineage lineage, Lineage::Read(run.storage(), run.Path("")));
  TP_ASSIGN_OR_RETURN(std::string stored,
                      FreeNumberedName(run, name, std::max(number, lineage.last_sequence() + 1)));
  return Destination{std::move(stored), name};
}

absl::StatusOr<std::string> FreeNumberedName(const Catalogue& run, std::string_view name,
                                             int64_t number) {
  if (number == 0) {
    TP_ASSIGN_OR_RETURN(const Lineage lineage, Lineage::Read(run.storage(), run.Path("")));
    number = lineage.last_sequence() + 1;
  }
  for (;; ++number) {
    std::string numbered = NumberedName(name, number);
    TP_ASSIGN_OR_RETURN(const bool is_taken, run.storage().Exists(run.Path(numbered)));
    TP_ASSIGN_OR_RETURN(const bool is_aliased, Has(run, run.Path(kAliasFolder, numbered)));
    if (!is_taken && !is_aliased) return numbered;
  }
}

absl::StatusOr<std::string> NameForRescue(const Catalogue& run, const std::string& name) {
  for (int number = 0;; ++number) {
    std::string tried = number == 0 ? name : RescuedName(name, number);
    const absl::StatusOr<Destination> destination = ChooseDestination(run, {tried});
    if (absl::IsAlreadyExists(destination.status())) continue;
    TP_RETURN_IF_ERROR(destination.status());
    if (run.storage().traits().is_file_system) return tried;
    TP_ASSIGN_OR_RETURN(const bool is_taken,
                        run.storage().Exists(run.Path(destination->stored_name)));
    if (!is_taken) return tried;
  }
}

absl::Status NameTakenError(const Catalogue& run, std::string_view name, std::string_view advice) {
  const std::string path = Quote(run.storage().Locate(run.Path(name)));
  if (const std::optional<Listed> old = run.Find(name).value_or(std::nullopt)) {
    absl::Status damage = FromProto(old->summary.damage());
    damage.Update(CheckFileSizes(run.storage(), *old));
    if (absl::IsDataLoss(damage)) {
      return absl::AlreadyExistsError(
          absl::StrCat(path, " exists and is damaged: ", damage.message(),
                       "; clear the way with `tiepoint rm ", path, "`"));
    }
  }
  return absl::AlreadyExistsError(absl::StrCat(path, " exists; ", advice));
}

}  // namespace tiepoint
