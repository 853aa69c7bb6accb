#ifndef TIEPOINT_CLIENT_CHECKPOINTER_H_
#define TIEPOINT_CLIENT_CHECKPOINTER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tiepoint/client/checkpoint.h"
#include "tiepoint/client/info.h"
#include "tiepoint/client/options.h"
#include "tiepoint/client/run_client.h"
#include "tiepoint/shard/errors.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {

class DeviceCopier;

// A save that runs in the background. Copies are cheap, and threads may share one. It may outlive
// its Checkpointer.
class PendingSave {
 public:
  // Whether the save has ended, after waiting at most `limit` for that.
  bool Done(absl::Duration limit = absl::ZeroDuration()) const;

  // Waits for the outcome. That collects it: the Checkpointer will not report a failure again.
  absl::StatusOr<Info> Wait() const;

  // Gives the save up on all ranks, unless it is being committed already. Does not wait.
  void Cancel() const;

 private:
  friend class Checkpointer;
  struct Outcome;
  PendingSave();

  std::shared_ptr<Outcome> outcome_;
};

// One rank's handle on a job: one launch of all ranks on one run.
//
// Calls marked "collective" are made by every rank, in the same order, and give all ranks the same
// verdict. They use no collective of the training job, and first wait for a pending save. Use one
// Checkpointer from one thread at a time; a process may hold several, as different ranks too.
// tiepoint/shard/errors.h lists the error codes.
class Checkpointer {
 public:
  // `target` is grpc://HOST:PORT/RUN for a daemon, with grpcs:// for TLS. Or it is a folder or
  // s3://BUCKET/PREFIX, which rank 0 then serves from its own process. Apart from
  // JobOptions::broadcast and JobOptions::rescue, this does not wait for the other ranks.
  static absl::StatusOr<std::unique_ptr<Checkpointer>> Join(std::string_view target,
                                                            const JobOptions& options = {});

  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;
  // Closes, and logs a failure. In a forked child it does nothing.
  ~Checkpointer();

  // Collective. Returns once the checkpoint is durable. On any failure but
  // ErrorKind::kOutcomeUnknown, this save was not committed.
  //
  // If an earlier asynchronous save failed and nobody collected that, this save is still tried,
  // and then the earlier failure is returned, with a message that gives both outcomes.
  absl::StatusOr<Info> Save(std::string_view name, const State& state,
                            const SaveOptions& options = {});

  // Collective. Copies the state into reused buffers and returns; the caller may then change it,
  // apart from Memory that has an owner or is marked copy_later.
  // A name that is taken is refused at once.
  // An uncollected earlier failure is returned once this save has started; Wait() reaches this one.
  absl::StatusOr<PendingSave> SaveAsync(std::string_view name, const State& state,
                                        const SaveOptions& options = {});

  // With JobOptions::rescue. Every rank takes the same snapshots. It copies the state as SaveAsync
  // does, and writes nothing: the keepers commit the last one when the job ends, unless a save has
  // made it needless. It waits until all ranks have the snapshot before it, and for a pending save
  // only when the tensors or their sharding are new, which the coordinator then checks. A
  // failure of the copies that are made in the background is a warning. It does nothing unless
  // IsReadyForSnapshot.
  absl::Status Snapshot(std::string_view name, const State& state, const SaveOptions& options = {});

  // False only with JobOptions::with_parity: while the last snapshot has no parity yet, or an
  // earlier job's keepers still hold their memory. Call SkipSnapshot then, or Snapshot.
  absl::StatusOr<bool> IsReadyForSnapshot(const WaitOptions& wait = {});

  // Says that the job has failed, so that Close does not wait long for other ranks to finish their
  // last snapshot. A destructor that runs for an exception does so by itself.
  void RequestRescue();

  // Every rank calls it once at every step. It is true on all of them at the same step: when a save
  // is due, and once after any rank has had a signal or a RequestStop. Otherwise it sends no
  // message.
  absl::StatusOr<bool> ShouldSave(int64_t step, const WaitOptions& wait = {});
  // True on all ranks from the step at which ShouldSave was true for a stop.
  bool ShouldStop() const;
  // Any thread of any rank may call it, with the effect of a signal in JobOptions::stop_on.
  void RequestStop();
  // Replaces JobOptions::stop_on.
  absl::Status StopOn(const std::vector<int>& signals);

  // Waits until the pending save or snapshot has copied the memory that is marked copy_later. It
  // does not report how that save fares.
  absl::Status WaitCopied(const WaitOptions& wait = {});

  // Gets this many bytes of SaveAsync's buffers ready in the background, so that the first such
  // save is as quick as later ones. It first waits for a pending save. `copier` is for language
  // bindings, and pins them.
  absl::Status Prepare(int64_t bytes, const WaitOptions& wait = {},
                       std::shared_ptr<DeviceCopier> copier = nullptr);

  // Waits for the pending save, and returns the first failure that nobody has collected.
  absl::Status Wait(const WaitOptions& wait = {});

  // Collective. Makes the job the run's one trainer, as a save_every or `rescue` does from the
  // start. It waits for another trainer to end, to fall silent for 30 s or to make no step for the
  // timeout, and gives kDeadlineExceeded if that one trains on. A step is a call of ShouldSave or
  // Snapshot, or any collective call. With `resumes_from`, the next save or rescue first rolls the
  // run back to that checkpoint.
  absl::Status BeginTraining(const std::optional<Info>& resumes_from = {},
                             const WaitOptions& wait = {});
  // Collective. Lets the next trainer in, as Close does.
  absl::Status EndTraining(const WaitOptions& wait = {});
  // Collective. As RunClient::RollBack, which a trainer's own hold would refuse. Load it next.
  absl::StatusOr<Info> RollBack(const CheckpointRef& checkpoint, const WaitOptions& wait = {});
  // Collective. Gives every rank each distinct `own` that is not empty, under the lowest rank that
  // gave it. Together they may take 32 MiB. `topic` must be the same on all, and appears in errors.
  absl::StatusOr<std::map<int, std::string>> Gather(std::string_view topic, std::string_view own,
                                                    const WaitOptions& wait = {});

  // Collective. As in RunClient, once the rescues of earlier jobs have ended.
  absl::StatusOr<std::optional<Info>> Latest(const WaitOptions& wait = {});
  absl::StatusOr<std::optional<Info>> LatestWithState(const WaitOptions& wait = {});
  // Collective. As Latest or LatestWithState, but it need not wait for a rescue, and the result may
  // then be Info::in_memory.
  absl::StatusOr<std::optional<Info>> LatestInMemory(bool with_state, const WaitOptions& wait = {});
  // Waits until no earlier job's rescue is under way, as run() needs for what is Info::in_memory.
  absl::Status AwaitEarlierRescue(const WaitOptions& wait = {});

  // Collective. Opens the same checkpoint on every rank, to be looked at before it is loaded. With
  // "latest", or the Info of one, that may be a snapshot which is still in memory. If its keepers
  // are lost before they have committed it, reading it gives kDataLoss.
  absl::StatusOr<Checkpoint> Open(const CheckpointRef& checkpoint, const WaitOptions& wait = {});
  // The same, but it waits for a rescue.
  absl::StatusOr<Checkpoint> OpenCommitted(const CheckpointRef& checkpoint,
                                           const WaitOptions& wait = {});

  // Collective. Fills `destination` in place, in its own sharding. A tensor without pieces counts
  // as wanted and is checked. A load that any rank must refuse, for names, shapes, dtypes, ties or
  // per-rank keys, changes nothing on any rank. After kDataLoss the destination is partly filled.
  absl::StatusOr<Loaded> Load(const Checkpoint& checkpoint, const State& destination,
                              const LoadOptions& options = {});
  // Open, then Load. If a snapshot in memory is lost meanwhile, all ranks load again after
  // OpenCommitted.
  absl::StatusOr<Loaded> Load(const CheckpointRef& checkpoint, const State& destination,
                              const LoadOptions& options = {});

  // For any one rank: list, verify, delete, pin. Valid until Close.
  const RunClient& run() const;
  absl::StatusOr<std::vector<Info>> List() const { return run().List(); }

  // Waits as Wait() does and leaves the job. Without a daemon, rank 0 goes on serving until
  // the others have left or the timeout passes. Later calls give kFailedPrecondition.
  //
  // With JobOptions::rescue, it waits until the keepers have committed the last snapshot, and warns
  // if they could not. A job that has failed leaves that to `tiepoint run`, if it has one.
  absl::Status Close(const WaitOptions& wait = {});

  // The rest is for language bindings, whose own work before a call can fail on one rank alone.

  // Takes the place of this rank's next collective call, when it cannot prepare for it. The other
  // ranks' call fails at once with `cause`, which must be a failure.
  void Abandon(const absl::Status& cause);

  // Takes the place of a Snapshot that this rank cannot prepare. With JobOptions::rescue, call it
  // too where Abandon takes the place of a SaveAsync.
  void SkipSnapshot();

 private:
  class Impl;
  explicit Checkpointer(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_CHECKPOINTER_H_
