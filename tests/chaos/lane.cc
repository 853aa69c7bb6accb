#include "tests/chaos/lane.h"

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <sstream>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "store/names.h"
#include "store/open_storage.h"
#include "tests/chaos/rank.h"
#include "tiepoint/client/checkpointer.h"

namespace tiepoint::testing {
namespace {

namespace fs = std::filesystem;

absl::Status Broken(const std::string& promise) { return absl::InternalError(promise); }

bool HasSharedMemory(const Process& process) {
  std::error_code gone;
  for (const auto& entry : fs::directory_iterator(absl::StrCat("/proc/", process.pid(), "/fd"))) {
    if (absl::StrContains(fs::read_symlink(entry, gone).native(), "tiepoint-windows")) return true;
  }
  return false;
}

}  // namespace

Lane::Lane(std::string root, int writers, bool can_fill, uint64_t seed)
    : root_(std::move(root)),
      can_fill_(can_fill),
      storage_(Must(OpenStorage(root_))),
      random_(seed) {
  for (int i = 0; i <= writers; ++i) daemons_.push_back(Start(i));
}

std::unique_ptr<Daemon> Lane::Start(int writer) {
  const std::string flag =
      absl::StrCat(writer == 0 ? "--listen" : "--writer-of", "=127.0.0.1:", port_);
  return std::make_unique<Daemon>(root_, std::vector<std::string>{flag, "--drain=0.1"});
}

void Lane::Pause(int most_ms) { absl::SleepFor(absl::Milliseconds(Between(0, most_ms))); }

void Lane::Launch(bool overwrite) {
  ranks_.clear();
  step_ += 2;
  const int world_size = Between(1, 4);
  for (int rank = 0; rank < world_size; ++rank) {
    ranks_.push_back(std::make_unique<Process>(std::vector<std::string>{
        fs::read_symlink("/proc/self/exe"), "--target=grpc://" + proxy_.address() + "/run",
        absl::StrCat("--rank=", rank), absl::StrCat("--world_size=", world_size),
        absl::StrCat("--step=", step_), absl::StrCat("--overwrite=", overwrite),
        absl::StrCat("--grpc=", Between(0, 2) == 0)}));
  }
  for (const auto& rank : ranks_) Eventually([&] { return !rank->out().empty(); });
}

std::string Lane::Strike() {
  Process& rank = *ranks_[Between(0, static_cast<int>(ranks_.size()) - 1)];
  const int victim = Between(0, 1) * Between(0, static_cast<int>(daemons_.size()) - 1);
  const std::string daemon = victim == 0 ? "the coordinator" : "a writer";
  const auto freeze = [&](Process& process) {
    // Now and then past every deadline.
    const bool is_long = Between(0, 9) == 0;
    process.Signal(SIGSTOP);
    is_long ? absl::SleepFor(absl::Seconds(11)) : Pause(500);
    process.Signal(SIGCONT);
    return is_long ? " for long" : " briefly";
  };
  switch (Between(0, can_fill_ ? 8 : 6)) {
    case 0:
      rank.Signal(SIGKILL);
      return "kill a rank";
    case 1:
      return absl::StrCat("freeze a rank", freeze(rank));
    case 2:
      return absl::StrCat("freeze ", daemon, freeze(*daemons_[victim]));
    case 3:
      for (int cuts = Between(1, 3); cuts > 0; --cuts, Pause(300)) proxy_.Cut();
      return "cut connections";
    case 4:
    case 5:
    case 6: {
      const bool gently = Between(0, 3) == 0;
      daemons_[victim]->Signal(gently ? SIGTERM : SIGKILL);
      daemons_[victim]->Wait();
      Pause(200);
      daemons_[victim] = Start(victim);
      return absl::StrCat(gently ? "terminate " : "kill ", daemon);
    }
    default: {
      // It leaves room for nothing, for a few small files, or for part of a checkpoint.
      const int64_t spare = (int64_t{Between(0, 2)} * Between(0, 1) * Between(0, 3000)) << 12;
      storage_
          ->Create("filler",
                   std::max<int64_t>(static_cast<int64_t>(fs::space(root_).available) - spare, 0))
          .IgnoreError();
      Pause(1000);
      storage_->Remove("filler").IgnoreError();
      return "fill the disk";
    }
  }
}

absl::StatusOr<Round> Lane::Run() {
  const bool overwrite = storage_->traits().is_file_system && Between(0, 3) == 0;
  Launch(overwrite);
  const auto all_ended = [&] { return std::ranges::all_of(ranks_, &Process::HasEnded); };
  Pause(static_cast<int>(absl::ToInt64Milliseconds(usual_length_)));
  Round round{.struck_in_time = !all_ended()};
  // So that faults fall anywhere in a job, however busy the machine is, and few come too late.
  usual_length_ *= round.struck_in_time ? 1.04 : 0.7;
  round.fault = Strike();

  absl::Status status = Eventually(all_ended) ? Judge(overwrite, round) : Broken("a rank hangs");
  if (status.ok()) status = CheckNothingIsLeft();
  if (status.ok()) return round;
  return InContext(absl::StrCat(Transcript(), "after step ", step_, " and \"", round.fault, "\""),
                   status);
}

absl::Status Lane::Judge(bool overwrite, Round& round) {
  std::map<int, std::set<std::string>> verdicts;  // by step
  round.all_succeeded = true;
  for (const auto& rank : ranks_) {
    if (rank->Wait() != 0 && rank->Wait() != 128 + SIGKILL)
      return Broken(absl::StrCat("a rank crashed with the status ", rank->Wait()));
    round.all_succeeded &= absl::StrContains(rank->out(), "loaded");
    for (const std::string_view line : absl::StrSplit(rank->out(), '\n')) {
      std::istringstream words{std::string(line)};
      std::string word;
      if (int step = 0; words >> word >> step) verdicts[step].insert(word);
      if (word == "corrupt") return Broken("a rank met wrong bytes");
    }
  }
  verdicts.erase(0);
  for (const auto& [step, words] : verdicts) {
    if (words.contains("saved") && words.contains("failed"))
      return Broken("the ranks' verdicts conflict");
    if (words.contains("saved")) acknowledged_[step] = NameOfStep(step, overwrite);
  }
  for (const auto& daemon : daemons_) {
    if (daemon->HasEnded())
      return Broken(absl::StrCat("a daemon crashed with the status ", daemon->Wait()));
  }

  // A commit whose ranks have all gone may still be under way.
  if (!Eventually([&] {
        return !std::ranges::any_of(daemons_, [](const auto& d) { return HasSharedMemory(*d); });
      })) {
    return Broken("shared memory is left behind");
  }
  TP_ASSIGN_OR_RETURN(const RunClient run, RunClient::Connect(JoinPath(root_, "run")));
  TP_ASSIGN_OR_RETURN(const std::vector<Info> listed, run.List());
  for (const Info& info : listed) {
    if (!checked_ids_.insert(info.id).second && info.damage.empty()) continue;
    TP_RETURN_IF_ERROR(run.Verify(info.name));
    TP_ASSIGN_OR_RETURN(const Checkpoint checkpoint, run.Open(info.name));
    TP_RETURN_IF_ERROR(CheckContents(checkpoint));
    if (verdicts[static_cast<int>(*info.step)].contains("failed"))
      return Broken("a save that failed is listed");
  }
  for (const auto& [step, name] : std::exchange(acknowledged_, {})) {
    const auto newer =
        std::ranges::count_if(listed, [&](const Info& info) { return *info.step > step; });
    const auto same = std::ranges::find(listed, name, &Info::name);
    if (same != listed.end() && *same->step == step) {
      acknowledged_[step] = name;
    } else if (newer < kKeptByChaos && (same == listed.end() || *same->step < step)) {
      return Broken(absl::StrCat("the acknowledged step ", step, " is lost"));
    }
  }
  return absl::OkStatus();
}

// What a killed coordinator left goes with the next save, even one that is then refused.
absl::Status Lane::CheckNothingIsLeft() {
  TP_ASSIGN_OR_RETURN(const auto checkpointer, Checkpointer::Join(daemons_[0]->Url("/run")));
  TP_RETURN_IF_ERROR(storage_->MakeDirectories("run/busy"));
  storage_->Mark("run/busy/file").IgnoreError();
  if (!absl::IsAlreadyExists(checkpointer->Save("busy", {}).status()))
    return Broken("a taken name was not refused");
  for (const auto folder :
       {kStagingFolder, kTrashFolder, kLeavingFolder, kReplacedFolder, kNameFolder}) {
    if (!Eventually([&] { return Must(storage_->List(JoinPath("run", folder))).empty(); })) {
      return Broken(absl::StrCat("something is left in ", folder));
    }
  }
  return absl::OkStatus();
}

std::string Lane::Transcript() const {
  std::string text;
  for (const auto& rank : ranks_) absl::StrAppend(&text, "-- a rank:\n", rank->out(), rank->err());
  for (const auto& daemon : daemons_) {
    const std::string log = daemon->err();
    absl::StrAppend(&text, "-- a daemon:\n",
                    log.substr(log.size() - std::min<size_t>(log.size(), 1500)));
  }
  return text;
}

}  // namespace tiepoint::testing
