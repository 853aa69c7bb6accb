#include "store/catalogue/rescue_record.h"

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/catalogue/commit.h"
#include "store/names.h"

namespace tiepoint {
namespace {

constexpr std::string_view kJob = ".job";
constexpr std::string_view kKeepers = ".keepers";
constexpr std::string_view kRound = ".round-";
constexpr std::string_view kOffer = ".offer-";
constexpr std::string_view kTry = ".try-";
constexpr std::string_view kFailure = ".failure";
constexpr int64_t kLongestNote = 4096;
constexpr int64_t kLongestOffer = 32 << 20;

absl::Status Superseded() {
  return absl::AbortedError("other keepers have gone on with the rescue, without this host");
}

}  // namespace

absl::StatusOr<std::vector<RescueRecord>> RescueRecord::OfOthers(const Catalogue& run,
                                                                 std::string_view own) {
  TP_ASSIGN_OR_RETURN(const auto names, run.storage().List(run.Path(kRescueFolder)));
  std::map<std::string, int> rounds;
  for (const std::string& name : names) {
    const std::string id = name.substr(0, name.find('.'));
    if (id == own || !CheckName("", id).ok()) continue;
    std::string_view ending = std::string_view(name).substr(id.size());
    int round = 0;
    if (!absl::ConsumePrefix(&ending, kRound) || !absl::SimpleAtoi(ending, &round)) round = 0;
    rounds[id] = std::max(rounds[id], round);
  }
  std::vector<RescueRecord> records;
  records.reserve(rounds.size());
  for (const auto& [id, round] : rounds) records.emplace_back(run, id, round);
  return records;
}

std::string RescueRecord::Path(std::string_view ending) const {
  return run_.Path(kRescueFolder, absl::StrCat(id_, ending));
}

absl::StatusOr<std::string> RescueRecord::Read(const std::string& path) const {
  TP_ASSIGN_OR_RETURN(const auto file, run_.storage().Open(path, Caching::kCached));
  return ReadAll(*file, kLongestOffer);
}

absl::StatusOr<std::vector<std::string>> RescueRecord::PathsOf(std::string_view ending) const {
  TP_ASSIGN_OR_RETURN(auto names, run_.storage().List(run_.Path(kRescueFolder)));
  std::erase_if(names, [prefix = absl::StrCat(id_, ending)](const std::string& name) {
    return !name.starts_with(prefix);
  });
  for (std::string& name : names) name = run_.Path(kRescueFolder, name);
  return names;
}

absl::Status RescueRecord::RemoveAll(std::string_view ending) const {
  TP_ASSIGN_OR_RETURN(const auto paths, PathsOf(ending));
  for (const std::string& path : paths) TP_RETURN_IF_ERROR(run_.storage().Remove(path));
  return absl::OkStatus();
}

absl::StatusOr<bool> RescueRecord::IsThere(std::string_view ending) const {
  const absl::Status there = run_.storage().Open(Path(ending), Caching::kCached).status();
  if (absl::IsNotFound(there)) return false;
  TP_RETURN_IF_ERROR(there);
  return true;
}

absl::StatusOr<std::unique_ptr<Lease>> RescueRecord::TakeLease(Holder holder) const {
  std::string path = Path(holder == Holder::kJob ? kJob : kKeepers);
  if (holder == Holder::kOneKeeper) absl::StrAppend(&path, "-", RandomId());
  TP_RETURN_IF_ERROR(run_.storage().MakeDirectories(run_.Path(kRescueFolder)));
  // A daemon that was killed may have left its lease at this path.
  TP_RETURN_IF_ERROR(run_.storage().Remove(path));
  return run_.storage().TakeLease(path);
}

absl::Status RescueRecord::Open() const {
  TP_ASSIGN_OR_RETURN(const bool is_alive, run_.storage().IsLeased(Path(kJob)));
  if (!is_alive) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the keeper does not find the job in ", Quote(run_.storage().Locate(Path(kJob))),
        "; it needs to see the same run, and to write there"));
  }
  const absl::Status marked = run_.storage().Mark(Path());
  return absl::IsAlreadyExists(marked) ? absl::OkStatus() : marked;
}

absl::Status RescueRecord::OpenIfBothAreAlive() const {
  TP_ASSIGN_OR_RETURN(const bool has_keepers, run_.storage().IsLeased(Path(kKeepers)));
  return has_keepers ? Open() : absl::OkStatus();
}

absl::Status RescueRecord::CheckOpen() const {
  // Look for a later round before looking for ID, since closing a record removes ID first.
  TP_ASSIGN_OR_RETURN(const bool is_superseded, IsThere(absl::StrCat(kRound, round_ + 1)));
  if (is_superseded) return Superseded();
  TP_ASSIGN_OR_RETURN(const bool is_open, IsThere(""));
  return is_open ? absl::OkStatus()
                 : absl::AbortedError("a later job has gone on without the rescue");
}

absl::Status RescueRecord::Begin() const {
  TP_RETURN_IF_ERROR(run_.storage().Remove(Path(kJob)));
  return CheckOpen();
}

absl::StatusOr<bool> RescueRecord::TakeOver() const {
  TP_RETURN_IF_ERROR(Begin());
  const absl::Status marked = run_.storage().Mark(Path(absl::StrCat(kRound, round_)));
  TP_RETURN_IF_ERROR(absl::IsAlreadyExists(marked) ? Superseded() : marked);
  return RecallAnnounced(run_, kRescueFolder, absl::StrCat(id_, kTry));
}

absl::Status RescueRecord::Announce(std::string_view name, std::string_view attempt) const {
  TP_RETURN_IF_ERROR(WriteFile(run_.storage(), Path(absl::StrCat(kTry, attempt)), name));
  return CheckOpen();
}

absl::Status RescueRecord::WriteOffer(std::string_view offer) const {
  // The offer holds a token, so only its owner may read it. Somebody who opens the new file before
  // its mode is set could still read the snapshot, as they can the checkpoint.
  constexpr uint32_t kOthers = 077;
  return WriteFile(run_.storage(), Path(absl::StrCat(kOffer, round_)), offer, kOthers);
}

std::optional<std::string> RescueRecord::ReadOffer() const {
  absl::StatusOr<std::string> offer = Read(Path(absl::StrCat(kOffer, round_)));
  return offer.ok() ? std::optional(*std::move(offer)) : std::nullopt;
}

void RescueRecord::End(const absl::Status& outcome) const {
  // What is left is cleared by the next job.
  if (outcome.ok() || !IsThere("").value_or(true)) return Close().IgnoreError();
  if (absl::IsAborted(CheckOpen())) return;
  WriteFile(run_.storage(), Path(kFailure), outcome.message().substr(0, kLongestNote))
      .IgnoreError();
  // Remove the keepers' leases, as that of a lost host would last for minutes.
  RemoveAll(kKeepers).IgnoreError();
}

absl::Status RescueRecord::Close() const {
  TP_RETURN_IF_ERROR(run_.storage().Remove(Path()));
  return RemoveAll(".");
}

absl::StatusOr<RescueRecord::Standing> RescueRecord::Look() const {
  TP_ASSIGN_OR_RETURN(const bool is_alive, run_.storage().IsLeased(Path(kJob)));
  if (is_alive) return Standing::kJobLives;
  TP_ASSIGN_OR_RETURN(const auto leases, PathsOf(kKeepers));
  for (const std::string& lease : leases) {
    TP_ASSIGN_OR_RETURN(const bool has_keepers, run_.storage().IsLeased(lease));
    if (!has_keepers) continue;
    TP_ASSIGN_OR_RETURN(const bool is_open, IsThere(""));
    return is_open ? Standing::kPending : Standing::kOver;
  }
  return Standing::kOver;
}

absl::StatusOr<absl::Time> RescueRecord::LastRenewal() const {
  TP_ASSIGN_OR_RETURN(const auto leases, PathsOf(kKeepers));
  absl::Time last = absl::InfinitePast();
  for (const std::string& lease : leases) {
    TP_ASSIGN_OR_RETURN(const FileStatus status, run_.storage().Stat(lease));
    last = std::max(last, status.written);
  }
  return last;
}

absl::Status RescueRecord::Settle(std::string_view cause) const {
  TP_ASSIGN_OR_RETURN(const bool was_open, IsThere(""));
  // Fence even a record that is closed, as whoever began to fence it may have died.
  TP_RETURN_IF_ERROR(run_.storage().Remove(Path()));
  TP_ASSIGN_OR_RETURN(const bool committed,
                      RecallAnnounced(run_, kRescueFolder, absl::StrCat(id_, kTry)));
  if (was_open && !committed) {
    run_.Warn(id_, absl::StrCat("an earlier job in ", Quote(run_.storage().Locate(run_.Path(""))),
                                " died, and no snapshot of it was rescued: ",
                                Printable(Read(Path(kFailure)).value_or(std::string(cause)))));
  }
  return Close();
}

}  // namespace tiepoint
