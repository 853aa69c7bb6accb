#include "snapshot/keeper_custody.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "base/parallel.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "base/warnings.h"
#include "client/session/reduce_stream.h"
#include "client/session/stall_timer.h"
#include "shard/geometry/checksum.h"
#include "shard/value/value_codec.h"
#include "snapshot/keeper_link.h"
#include "snapshot/snapshot_memory.h"
#include "snapshot/spared.h"
#include "snapshot/turns.h"

namespace tiepoint {
namespace {

// The flags of TOPIC_SNAPSHOT.
constexpr uint32_t kFailed = 1;
constexpr uint32_t kNewLayout = 2;

// Without parity, only a little is sent to another host, so a snapshot waits for that.
constexpr absl::Duration kLongestWaitForProtection = absl::Seconds(1);
constexpr absl::Duration kLongestUnprotected = absl::Minutes(1);

bool IsWhole(const absl::StatusOr<v1::Reduced>& result) {
  return result.ok() && (result->flags() & kFailed) == 0;
}

// What a rank contributes: a digest of the snapshot's name and step in the high 32 bits, and a
// digest of its plain values in the low ones.
uint64_t DigestOf(const v1::Save& request, const State& state) {
  return (Checksum(absl::StrCat(request.step(), " ", request.name())) << 32) |
         (ValueCodec::DigestOfCommon(state.values) >> 32);
}

bool HaveOneName(const v1::Reduced& all) { return all.lowest() >> 32 == all.highest() >> 32; }

// For rank 0's stream of TOPIC_SNAPSHOT. The keepers then begin to protect the snapshot.
std::function<void(ReduceStream&)> TellOfWholeSnapshots(const KeeperLink& keeper) {
  return [tell = keeper.WholeTeller(), told = uint64_t{0}](ReduceStream& stream) mutable {
    for (const uint64_t last = stream.ended(); told < last;) {
      const auto result = stream.ResultOf(++told).value_or(absl::CancelledError(""));
      if (IsWhole(result) && HaveOneName(*result)) tell(told);
    }
  };
}

class KeeperCustody final : public Custody {
 public:
  KeeperCustody(std::unique_ptr<SnapshotMemory> memory, KeeperLink keeper, Session& session,
                const JobOptions& options, CheckCall check)
      : memory_(std::move(memory)),
        keeper_(std::move(keeper)),
        warn_(OncePerTopic(options.connect.on_warning)),
        check_(std::move(check)),
        is_alone_(options.world_size == 1),
        with_parity_(options.with_parity),
        session_(session),
        finished_(session.Place(), v1::ReduceRequest::TOPIC_SNAPSHOT,
                  options.rank == 0 && keeper_.protection().is_on() ? TellOfWholeSnapshots(keeper_)
                                                                    : nullptr) {
    if (with_parity_) spared_.emplace(session.Place());
    session.BeforeReport([this](const std::string& name, const std::string& attempt) {
      const absl::MutexLock lock(mutex_);
      turns_.NoteReported(name, attempt);
      memory_->Note(turns_.notes());
    });
  }

  absl::Status Prepare(int64_t bytes, std::shared_ptr<DeviceCopier> copier) override {
    // For the record and the attached files.
    constexpr int64_t kSpare = 1 << 20;
    constexpr int64_t kMostBytes = int64_t{1} << 56;
    preparer_ = {};
    TP_RETURN_IF_ERROR(CheckParity());
    const SnapshotMemory::Need need = NeedFor(std::clamp<int64_t>(bytes, 0, kMostBytes) + kSpare);
    TP_RETURN_IF_ERROR(memory_->CheckRoomFor(need));
    // A failure in the background is ignored, as the next snapshot meets it again.
    preparer_ = std::jthread([this, need, copier = std::move(copier)](const std::stop_token& stop) {
      YieldToTraining();
      if (memory_->Reserve(need, /*in_use=*/-1, stop).ok() && copier != nullptr)
        memory_->Pin(copier, stop).IgnoreError();
    });
    return absl::OkStatus();
  }

  absl::StatusOr<bool> IsReady(const WaitOptions& wait) override {
    TP_RETURN_IF_ERROR(SettleLast(wait, /*checks=*/true));
    keeper_.Check();
    TP_RETURN_IF_ERROR(CheckParity());
    // A rank may hear of the new parity, or of the earlier rescue's end, a moment later than the
    // others. It then skips, which costs all ranks just this one snapshot.
    const bool is_ready = AwaitProtection() && !IsSharingMemory();
    return is_ready || !with_parity_;
  }

  absl::Status Begin(const State& state, PreparedSave& save, Use use, Packer& packer,
                     const WaitOptions& wait) override {
    TP_RETURN_IF_ERROR(SettleLast(wait, /*checks=*/true));
    keeper_.Check();
    std::optional<uint64_t> agreed;
    if (use == Use::kSave) {
      // A save needs the second buffer, and would wait for the earlier rescue in any case.
      if (IsSharingMemory()) TP_RETURN_IF_ERROR(session_.AwaitEarlierRescue(wait));
      has_both_buffers_ = true;
      const bool is_pending = !AwaitProtection();
      if (spared_) {
        TP_ASSIGN_OR_RETURN(agreed, spared_->Agree(NextNumber(), Protected(), is_pending, wait));
        keeper_.Check();
      }
    }
    if (use == Use::kRescue) keeper_.NoteSnapshot();
    const uint64_t layout = LayoutIdOf(save);
    // A save's layout needs no check, as the save itself fails if the layout is unfit.
    if (use == Use::kSave) accepted_.insert(layout);
    // Check now if the last check failed, or if this rank is alone. Otherwise SettleLast checks at
    // the next snapshot, when the ranks have learnt whether any has a new layout.
    if (use == Use::kRescue && (was_refused_ || (is_alone_ && !accepted_.contains(layout)))) {
      TP_RETURN_IF_ERROR(Check(save.request, save.declaration, wait));
      accepted_.insert(layout);
      was_refused_ = false;
    }
    TP_RETURN_IF_ERROR(Write(save, packer, agreed.value_or(Protected())));
    layout_ = layout;
    contribution_.set_value(DigestOf(save.request, state));
    contribution_.set_flags(accepted_.contains(layout) ? 0 : kNewLayout);
    Inventory inventory = Inventory::Of(state);
    const absl::MutexLock lock(mutex_);
    turns_.Begin(buffer_, std::move(inventory));
    contribution_.set_round(turns_.count());
    if (use == Use::kSave && turns_.NoteSavingLast()) memory_->Note(turns_.notes());
    return absl::OkStatus();
  }

  absl::Status Finish(const absl::Status& copied) override {
    absl::Status status =
        copied.ok() ? memory_->Publish(buffer_, contribution_.round(), place_) : copied;
    if (!status.ok()) contribution_.set_flags(kFailed);
    finished_.Contribute(contribution_);
    return status;
  }

  void Skip() override {
    // Settle the last snapshot even so: the other ranks may find it whole, and then write over the
    // one before it.
    SettleLast({.timeout = kGrace}, /*checks=*/true).IgnoreError();
    v1::Contribution failure;
    failure.set_flags(kFailed);
    const absl::MutexLock lock(mutex_);
    turns_.Skip();
    failure.set_round(turns_.count());
    finished_.Contribute(failure);
  }

  void NoteSaving(const State& state, const PreparedSave& save) override {
    accepted_.insert(LayoutIdOf(save));
    const Inventory inventory = Inventory::Of(state);
    const absl::MutexLock lock(mutex_);
    turns_.NoteSaving(inventory);
  }

  void NoteSaved(const absl::StatusOr<Info>& result) override {
    const absl::MutexLock lock(mutex_);
    const std::optional<int> spent = result.ok()
                                         ? turns_.NoteCommitted(result->diverged.empty())
                                         : turns_.NoteFailed(CouldNeverBeSaved(result.status()));
    // Drop the buffer before updating the notes, so that after a kill in between, the keeper still
    // finds the attempt to recall.
    if (spent) memory_->Drop(*spent);
    memory_->Note(turns_.notes());
  }

  void NoteLoaded(const State& destination, std::optional<bool> voids) override {
    const absl::MutexLock lock(mutex_);
    if (!turns_.HoldsAny() ||
        !(voids ? *voids : turns_.IsOverwrittenBy(Inventory::Of(destination))))
      return;
    turns_.VoidAll();
    memory_->Note(turns_.notes());
  }

  void End(const WaitOptions& wait) override {
    preparer_ = {};
    // Another rank may still be copying what this one has finished.
    SettleLast(wait, /*checks=*/false).IgnoreError();
    keeper_.End();
  }

  bool IsAwaitedByWrapper() const override { return keeper_.has_wrapper(); }

  absl::StatusOr<bool> AwaitRescue(const WaitOptions& wait) override {
    bool holds_any = false;
    bool holds_unsaved = false;
    {
      const absl::MutexLock lock(mutex_);
      holds_any = turns_.HoldsAny();
      holds_unsaved = turns_.HoldsUnsaved();
    }
    // Wait for the keeper, as this process may take its container, and so the keeper, down with it.
    // Wait even if this rank's snapshots are saved, since another rank's may not be. Without any
    // snapshot, a short wait only lets the keeper finish its changes to the run.
    const absl::Status outcome =
        keeper_.AwaitOutcome(wait, holds_any ? absl::InfiniteDuration() : kGrace);
    if (holds_unsaved) TP_RETURN_IF_ERROR(outcome);
    return holds_unsaved;
  }

 private:
  // While an earlier job's keepers hold its snapshot, this job has one buffer, or with parity none.
  bool IsSharingMemory() const { return !has_both_buffers_ && session_.trainer().AwaitsRescue(); }

  // The last snapshot that this rank knows to have parity, or 0.
  uint64_t Protected() const {
    return with_parity_ ? keeper_.protection().protected_snapshot() : 0;
  }

  uint64_t NextNumber() {
    const absl::MutexLock lock(mutex_);
    return turns_.count() + 1;
  }

  SnapshotMemory::Need NeedFor(int64_t bytes) const {
    if (IsSharingMemory()) return {bytes, with_parity_ ? 0 : 1};
    const v1::KeeperMessage::Protection& protection = keeper_.protection();
    const double share = protection.settled() == 0 ? protection.parity_per_byte() : 0;
    return {.bytes = bytes, .parity = static_cast<int64_t>(share * static_cast<double>(bytes))};
  }

  absl::Status CheckParity() const {
    return with_parity_ ? FromProto(keeper_.protection().refusal()) : absl::OkStatus();
  }

  // Whether the keepers are done with the newest snapshot. Until they are, writing over the one
  // before it would leave none that survives the loss of a host.
  bool AwaitProtection() {
    uint64_t newest = 0;
    {
      const absl::MutexLock lock(mutex_);
      newest = turns_.newest();
    }
    const auto is_pending = [&] {
      return keeper_.protection().is_on() && keeper_.protection().settled() < newest;
    };
    // Keepers that have fallen behind are not waited for again until they have caught up.
    const absl::Time end = absl::Now() + kLongestWaitForProtection;
    while (!with_parity_ && !behind_since_ && is_pending() && absl::Now() < end)
      keeper_.Check(kPollInterval);
    if (!is_pending()) {
      behind_since_.reset();
      return true;
    }
    behind_since_ = behind_since_.value_or(absl::Now());
    if (absl::Now() - *behind_since_ > kLongestUnprotected) {
      warn_("behind",
            absl::StrCat(
                "the keepers have not caught up with the snapshots for a minute, so ",
                with_parity_ ? "none has been taken since" : "these would be lost with a host",
                "; a keeper may have died, or the network between them is slow"));
    }
    return false;
  }

  absl::Status Check(const v1::Save& request, const Declaration& declaration,
                     const WaitOptions& wait) const {
    v1::Arrive arrive;
    *arrive.mutable_check() = request;
    return InContext(absl::StrCat("the snapshot ", Quote(request.name()), " could not be saved"),
                     check_(std::move(arrive), declaration, wait));
  }

  // Learns whether all ranks have the last snapshot. If any has a new layout, or their values
  // have come to differ, they have that checked before they give up the snapshot before it.
  absl::Status SettleLast(const WaitOptions& wait, bool checks) {
    if (const absl::MutexLock lock(mutex_); !turns_.unsettled()) return absl::OkStatus();
    const uint64_t last = contribution_.round();
    TP_RETURN_IF_ERROR(
        InContext("the snapshot before this one is not yet whole", finished_.Await(last, wait)));
    const absl::StatusOr<v1::Reduced> result =
        finished_.ResultOf(last).value_or(absl::CancelledError(""));
    // kCancelled means that some rank skipped the snapshot, and has had an error of its own.
    if (!result.ok() && !absl::IsCancelled(result.status())) return result.status();
    absl::Status whole = IsWhole(result) ? absl::OkStatus() : absl::CancelledError("");
    if (whole.ok() && !HaveOneName(*result)) {
      whole = absl::CancelledError("");
      warn_("differ",
            "the ranks have given one snapshot different names or steps, so it cannot be rescued; "
            "every rank must take the same snapshots");
    }
    const bool values_differ = whole.ok() && result->lowest() != result->highest();
    if (whole.ok() && checks &&
        ((result->flags() & kNewLayout) != 0 || (values_differ && !values_may_differ_))) {
      whole = Check(record_.save(), {.layout = record_.layout(), .values = record_.values()},
                    {.interrupted = wait.interrupted});
      was_refused_ = CouldNeverBeSaved(whole);
      if (was_refused_) {
        warn_("refused", std::string(whole.message()));
      } else {
        TP_RETURN_IF_ERROR(whole);
        accepted_.insert(layout_);
        values_may_differ_ = values_differ;
      }
    }
    const absl::MutexLock lock(mutex_);
    if (!whole.ok()) memory_->Drop(buffer_);
    turns_.Settle(whole.ok());
    return absl::OkStatus();
  }

  // Packs the fragments into the free buffer, and puts the record after them. `spared` is the last
  // snapshot that has parity, which is kept until a later one does.
  absl::Status Write(PreparedSave& save, Packer& packer, uint64_t spared) {
    preparer_ = {};
    int in_use = -1;
    has_both_buffers_ = !IsSharingMemory();
    {
      const absl::MutexLock lock(mutex_);
      buffer_ = has_both_buffers_ ? turns_.Free(spared) : 0;
      in_use = turns_.saving().value_or(-1);
    }
    record_ = RecordOf(save);
    const auto record_size = static_cast<int64_t>(record_.ByteSizeLong());
    std::span<std::byte> bytes;
    std::vector<Fragment>& fragments = save.declaration.fragments;
    TP_RETURN_IF_ERROR(packer.Pack(
        fragments, /*owned_too=*/true, [&](int64_t size) -> absl::StatusOr<SnapshotBuffer*> {
          place_ = {size, size + record_size};
          const SnapshotMemory::Need need =
              has_both_buffers_ ? NeedFor(place_.end) : SnapshotMemory::Need{place_.end, 1};
          TP_RETURN_IF_ERROR(memory_->Reserve(need, in_use));
          TP_ASSIGN_OR_RETURN(SnapshotBuffer * room, memory_->Invalidate(buffer_));
          bytes = room->bytes();
          return room;
        }));
    for (int i = 0; i < record_.offsets_size(); ++i)
      record_.set_offsets(i, fragments[i].view.memory.address - bytes.data());
    if (record_.SerializeToArray(&bytes[place_.begin], static_cast<int>(record_size)))
      return absl::OkStatus();
    return absl::InternalError("cannot record a snapshot");
  }

  const std::unique_ptr<SnapshotMemory> memory_;
  KeeperLink keeper_;
  const WarningSink warn_;
  const CheckCall check_;
  const bool is_alone_;
  const bool with_parity_;
  Session& session_;  // until End
  ReduceStream finished_;
  std::optional<Spared> spared_;  // with parity

  // Of the last snapshot.
  int buffer_ = 0;
  v1::SnapshotRecord record_;
  ByteRange place_;  // of the record
  uint64_t layout_ = 0;
  v1::Contribution contribution_;
  // The layouts that need no check, and whether the last check has failed.
  absl::flat_hash_set<uint64_t> accepted_;
  bool was_refused_ = false;
  // The ranks give different keys in their plain values, so a difference of digests tells nothing.
  bool values_may_differ_ = false;
  bool has_both_buffers_ = false;
  std::optional<absl::Time> behind_since_;

  absl::Mutex mutex_;
  Turns turns_ ABSL_GUARDED_BY(mutex_);
  // Last, so that it ends first.
  std::jthread preparer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Custody>> MakeKeeperCustody(Session& session,
                                                           std::string_view target,
                                                           const JobOptions& options,
                                                           CheckCall check) {
  absl::StatusOr<std::unique_ptr<SnapshotMemory>> memory = SnapshotMemory::Create();
  TP_ASSIGN_OR_RETURN(KeeperLink keeper, KeeperLink::Open(session, target, options, memory));
  return std::make_unique<KeeperCustody>(*std::move(memory), std::move(keeper), session, options,
                                         std::move(check));
}

}  // namespace tiepoint
