// The part of Catalogue that looks at a whole run.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "base/parallel.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "google/protobuf/util/time_util.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/divergence.h"
#include "store/catalogue/line.h"
#include "store/catalogue/own_files.h"
#include "store/names.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

std::string WithoutDigits(std::string name) {
  std::erase_if(name, absl::ascii_isdigit);
  return name;
}

bool IsForbidden(const std::shared_ptr<const Listed>& checkpoint) {
  return checkpoint != nullptr && checkpoint->summary.damage().code() ==
                                      static_cast<int>(absl::StatusCode::kPermissionDenied);
}

// An overwrite that cannot exchange folders moves the old one aside for a moment, and a crash
// leaves it there. The second survey catches an overwrite that has ended since the first.
absl::Status AddOverwritten(const Catalogue& run, std::vector<Subfolder>& subfolders) {
  Storage& storage = run.storage();
  TP_ASSIGN_OR_RETURN(const bool moves_aside, storage.Exists(run.Path(kReplacedFolder)));
  if (!moves_aside) return absl::OkStatus();
  TP_ASSIGN_OR_RETURN(const auto replaced, storage.List(run.Path(kReplacedFolder)));
  TP_ASSIGN_OR_RETURN(std::vector<Subfolder> more, storage.Survey(run.Path(""), kManifestFile));
  for (const std::string& name : replaced) more.push_back({name});
  absl::flat_hash_set<std::string> names;
  for (const Subfolder& one : subfolders) names.insert(one.name);
  for (Subfolder& one : more) {
    if (names.insert(one.name).second) subfolders.push_back(std::move(one));
  }
  return absl::OkStatus();
}

// Empty if `latest`, which may be null, passes over nothing.
std::string DescribePassedOver(const Listing& listing, const Listed* latest) {
  std::vector<std::string> diverged;
  std::vector<std::string> copies;
  std::string tensors;
  for (const auto& one : PassedOver(listing, latest)) {
    (one->summary.on_line() ? diverged : copies).push_back(Quote(one->summary.name()));
    if (one->summary.on_line() && tensors.empty()) tensors = FormatTensors(one->summary.diverged());
  }
  std::string text;
  if (!diverged.empty()) {
    absl::StrAppend(&text, "; passed over ", FormatList(diverged),
                    ", where training had diverged, with a NaN or an infinity in ", tensors);
  }
  if (!copies.empty()) {
    absl::StrAppend(&text, "; passed over ", FormatList(copies),
                    ", which this run did not commit under such a name");
  }
  return text;
}

}  // namespace

absl::StatusOr<Catalogue::Scanned> Catalogue::Scan() const {
  const ScanCache::Clock::time_point start = ScanCache::Clock::now();
  TP_ASSIGN_OR_RETURN(std::vector<Subfolder> subfolders, storage_->Survey(Path(""), kManifestFile));
  TP_RETURN_IF_ERROR(CheckIsRun());
  if (storage_->traits().is_file_system) TP_RETURN_IF_ERROR(AddOverwritten(*this, subfolders));
  std::erase_if(subfolders, [](const Subfolder& one) { return !CheckName("", one.name).ok(); });
  TP_ASSIGN_OR_RETURN(Listing found, ReadSubfolders(subfolders));
  TP_ASSIGN_OR_RETURN(Lineage lineage, Lineage::Read(*storage_, run_));
  TP_ASSIGN_OR_RETURN(const std::vector<std::string> pins, storage_->List(Path(kPinFolder)));
  for (std::shared_ptr<const Listed>& checkpoint : found) {
    if (checkpoint == nullptr) continue;
    const bool pinned = std::ranges::binary_search(pins, checkpoint->summary.stored_name());
    if (pinned == checkpoint->summary.pinned()) continue;
    const auto changed = std::make_shared<Listed>(*checkpoint);
    changed->summary.set_pinned(pinned);
    checkpoint = changed;
  }
  TP_RETURN_IF_ERROR(DropUnreadableStrangers(found, lineage));
  Listing listing = Arrange(found, lineage);
  shared_->cache.Remember(subfolders, found);
  shared_->cache.SetLast(listing, start);
  return Scanned{std::move(listing), std::move(lineage), std::move(subfolders)};
}

absl::StatusOr<Listing> Catalogue::ReadSubfolders(const std::vector<Subfolder>& subfolders) const {
  Listing found = shared_->cache.Recall(subfolders);
  std::vector<size_t> unknown;
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i] == nullptr) unknown.push_back(i);
  }
  TP_RETURN_IF_ERROR(
      ParallelFor(unknown.size(), storage_->traits().requests_at_once, [&](size_t i, int) {
        const std::string& name = subfolders[unknown[i]].name;
        absl::StatusOr<std::optional<Listed>> read = ReadNamed(name);
        // In an object store, a failure says nothing of this one checkpoint.
        if (!read.ok() && !storage_->traits().is_file_system) return read.status();
        if (!read.ok()) {
          Listed unreadable{Path(name)};
          unreadable.summary.set_name(name);
          unreadable.summary.set_stored_name(name);
          unreadable.summary.set_path(storage_->Locate(unreadable.folder));
          *unreadable.summary.mutable_damage() = ToProto(read.status());
          read = std::move(unreadable);
        }
        if (read->has_value()) found[unknown[i]] = std::make_shared<Listed>(**std::move(read));
        return absl::OkStatus();
      }));
  return found;
}

// A folder that we may not enter is a checkpoint if a commit has left its mark for that name, or if
// there is another sign of that. Otherwise it is somebody's logs, say.
absl::Status Catalogue::DropUnreadableStrangers(Listing& found, const Lineage& lineage) const {
  if (std::ranges::none_of(found, IsForbidden)) return absl::OkStatus();
  TP_ASSIGN_OR_RETURN(const auto committed, storage_->List(Path(kCommittedFolder)));
  std::set<std::string> patterns;
  int64_t highest = 0;
  for (const auto& checkpoint : found) {
    if (checkpoint == nullptr || !checkpoint->summary.has_manifest()) continue;
    patterns.insert(WithoutDigits(checkpoint->summary.name()));
    highest = std::max(highest, checkpoint->summary.manifest().sequence());
  }
  for (std::shared_ptr<const Listed>& one : found) {
    if (!IsForbidden(one) || storage_->Exists(JoinPath(one->folder, kManifestFile)).value_or(false))
      continue;
    const std::string& name = one->summary.name();
    if (name == "lost+found" ||
        !(std::ranges::binary_search(committed, name) || patterns.contains(WithoutDigits(name)) ||
          lineage.HasUnmarkedCommitAfter(highest))) {
      one = nullptr;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Catalogue::Checked> Catalogue::List(bool checks_files) const {
  TP_ASSIGN_OR_RETURN(const Scanned scanned, Scan());
  const std::vector<Position> positions = PositionsOf(scanned.checkpoints, scanned.lineage);
  std::map<std::string_view, const std::map<std::string, int64_t>*> sizes;
  for (const Subfolder& subfolder : scanned.subfolders) {
    if (subfolder.sizes) sizes[subfolder.name] = &*subfolder.sizes;
  }
  std::vector<std::optional<Listed>> checked(positions.size());
  TP_RETURN_IF_ERROR(ParallelFor(
      checked.size(), storage_->traits().requests_at_once, [&](size_t i, int) -> absl::Status {
        Listed checkpoint = *scanned.checkpoints[i];
        const std::string& name = checkpoint.summary.stored_name();
        const auto known = sizes.find(name);
        if (checks_files &&
            !CheckFileSizes(*storage_, checkpoint, known == sizes.end() ? nullptr : known->second)
                 .ok()) {
          // It may have been pruned or replaced since, and a listing may be older than a manifest.
          const absl::Status whole = CheckFileSizes(*storage_, checkpoint);
          TP_ASSIGN_OR_RETURN(const std::optional<Listed> now, ReadNamed(name));
          if (!now) return absl::OkStatus();
          if (!whole.ok() && now->summary.manifest().id() == checkpoint.summary.manifest().id())
            *checkpoint.summary.mutable_damage() = ToProto(whole);
        }
        const auto [kind, time, sequence, rank] = positions[i];
        checkpoint.position =
            absl::StrFormat("%d/%020d/%020d/%020d/%s", kind, time, sequence, rank, name);
        checked[i] = std::move(checkpoint);
        return absl::OkStatus();
      }));
  std::vector<Listed> checkpoints;
  for (std::optional<Listed>& checkpoint : checked) {
    if (checkpoint) checkpoints.push_back(*std::move(checkpoint));
  }
  return Checked{std::move(checkpoints), scanned.lineage.rollbacks()};
}

absl::StatusOr<std::optional<Listed>> Catalogue::FindLatest(bool with_state) const {
  // A name that proves to be no checkpoint may have just been pruned, in favour of one that came
  // too late to be seen. Other programs' folders may come and go without end, hence the bound.
  constexpr int kMostLooks = 8;
  TP_ASSIGN_OR_RETURN(Scanned scanned, Scan());
  for (int look = 1; scanned.checkpoints.size() < scanned.subfolders.size() && look < kMostLooks;
       ++look) {
    TP_ASSIGN_OR_RETURN(Scanned again, Scan());
    std::swap(scanned, again);
    if (scanned.checkpoints.size() == again.checkpoints.size() &&
        std::ranges::equal(scanned.subfolders, again.subfolders, {}, &Subfolder::name,
                           &Subfolder::name)) {
      break;
    }
  }
  if (scanned.checkpoints.empty()) return std::nullopt;
  const Listed& first = *scanned.checkpoints.front();
  const Listed* latest = Latest(scanned.checkpoints, with_state);
  if (first.summary.has_damage()) {
    return InContext(
        absl::StrCat("cannot tell which checkpoint is the latest; name one",
                     latest == nullptr ? "" : ", such as " + Quote(latest->summary.name()),
                     ", or remove this one with `tiepoint rm`"),
        DamageOf(first.summary));
  }
  if (const Listed* stripped = with_state ? StrippedInTheWay(scanned.checkpoints) : nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("no job can resume from ", Quote(stripped->summary.path()),
                     ", which has been stripped of its training state; ",
                     latest == nullptr ? ""
                                       : absl::StrCat("go back to ", Quote(latest->summary.name()),
                                                      " with `tiepoint rollback`, or "),
                     "load its weights by name and train on in a new run"));
  }
  if (const std::string passed = DescribePassedOver(scanned.checkpoints, latest); !passed.empty()) {
    const std::string run = Quote(storage_->Locate(run_));
    Warn(passed,
         absl::StrCat(latest == nullptr ? absl::StrCat(run, " has no checkpoint to resume from")
                                        : absl::StrCat("the latest checkpoint of ", run, " is ",
                                                       Quote(latest->summary.name())),
                      passed,
                      ". Only if that is as it should be, `tiepoint rollback` to it accepts it"));
  }
  if (latest == nullptr) return std::nullopt;
  return *latest;
}

absl::StatusOr<Listing> Catalogue::ListSettled(std::string_view just_committed) const {
  std::optional<Listing> recent;
  std::optional<Listed> newest;
  if (!just_committed.empty()) recent = shared_->cache.Last(absl::Seconds(1));
  if (recent) {
    TP_ASSIGN_OR_RETURN(newest, FindStored(just_committed));
  }
  Listing listing;
  if (newest && !DependsOnOthers(*newest)) {
    listing = *std::move(recent);
    std::erase_if(listing,
                  [&](const auto& one) { return one->summary.stored_name() == just_committed; });
    listing.push_back(std::make_shared<Listed>(*std::move(newest)));
  } else {
    TP_ASSIGN_OR_RETURN(Scanned scanned, Scan());
    listing = std::move(scanned.checkpoints);
  }
  std::erase_if(listing,
                [](const auto& one) { return one->summary.copied() || one->summary.has_damage(); });
  const auto sequence_of = [](const auto& one) { return one->summary.manifest().sequence(); };
  if (!std::ranges::is_sorted(listing, {}, sequence_of))
    std::ranges::sort(listing, {}, sequence_of);
  if (!storage_->traits().is_file_system) return listing;

  // In a folder, a commit is listed before it is durable, and is undone if its sync fails. Until
  // its attempt has ended, it must not stand in for another checkpoint.
  TP_ASSIGN_OR_RETURN(const auto leases, storage_->List(Path(kLeaseFolder)));
  absl::flat_hash_set<const Listed*> in_doubt;
  for (const auto& checkpoint : shared_->cache.Unsettled(listing)) {
    const std::string& id = checkpoint->summary.manifest().id();
    bool live = std::ranges::binary_search(leases, id);
    if (live) {
      TP_ASSIGN_OR_RETURN(live, storage_->IsLeased(Path(kLeaseFolder, id)));
    }
    // The attempt may have undone its commit and ended since the first look.
    TP_ASSIGN_OR_RETURN(const std::optional<Listed> now,
                        ReadNamed(checkpoint->summary.stored_name()));
    if (!live && now && now->summary.manifest().id() == id) {
      shared_->cache.Settle(checkpoint);
    } else {
      in_doubt.insert(checkpoint.get());
    }
  }
  std::erase_if(listing, [&](const auto& one) { return in_doubt.contains(one.get()); });
  // Or it may have died before its sync.
  TP_RETURN_IF_ERROR(storage_->SyncDirectory(Path("")));
  return listing;
}

}  // namespace tiepoint
