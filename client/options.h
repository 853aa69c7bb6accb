#ifndef TIEPOINT_CLIENT_OPTIONS_H_
#define TIEPOINT_CLIENT_OPTIONS_H_

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace tiepoint {

enum class Transport {
  kAuto,  // shared memory on the writer's host; reads go straight to storage where it is visible
  kGrpc,  // every byte crosses gRPC, both ways
};

// How to reach a target.
struct ConnectOptions {
  // The longest time without progress, unless a call says otherwise.
  absl::Duration timeout = absl::Seconds(600);
  Transport transport = Transport::kAuto;
  // The access token. If empty, the environment variable TIEPOINT_TOKEN is used. For a grpcs://
  // target, TIEPOINT_TLS_CA, TIEPOINT_TLS_CERT and TIEPOINT_TLS_KEY name the files, if any.
  std::string token;
  // Is told once of what does not fail a call and should not pass unseen, such as a checkpoint that
  // could not be pruned. Rank 0 gets those that concern the whole job. It may be called on any
  // thread, and must not call Tiepoint. Without it, they are logged.
  std::function<void(const std::string&)> on_warning;
  // Is told in the same way of what belongs in a log: each prune, retry and lost writer.
  std::function<void(const std::string&)> on_event;
};

// Who a rank is, and how it finds the others.
struct JobOptions {
  int rank = 0;
  int world_size = 1;
  // The same on all ranks of one launch, and different for the next. If empty, it is made up and
  // sent by `broadcast`; without that, the ranks that join a run at the same time form the job.
  std::string job_id;
  // Called once, on every rank, during Join: returns rank 0's argument on all of them.
  std::function<absl::StatusOr<std::string>(const std::string&)> broadcast;
  // For a folder target without `broadcast`: the HOST:PORT where rank 0 is to listen. Unless that
  // is a loopback address, all ranks need the same token.
  std::string coordinator;
  // For a folder target with `broadcast`: all ranks share a host, so rank 0 listens on loopback
  // alone. Otherwise it listens on every interface, behind a random token.
  bool single_host = false;
  // The name or address by which other hosts reach rank 0. Its host name if empty.
  std::string advertised_host;
  ConnectOptions connect;

  // Retention. After each commit the run keeps its latest checkpoint, the pinned ones and those
  // that any of these rules names. With none set, the daemon's rules apply, and otherwise all are
  // kept.
  int keep_last = 0;
  // The best by SaveOptions::metrics[best_metric], which is the lowest unless best_is_highest.
  int keep_best = 0;
  std::string best_metric;
  bool best_is_highest = false;
  // Those whose step is a multiple of this.
  int64_t keep_every = 0;
  // Only the newest this many sound saves keep their training state. Older ones are stripped, as by
  // RunClient::Strip, unless they are pinned. By itself it prunes nothing.
  int keep_state = 0;

  // Without a daemon: the bytes that each host's writer may use for buffers. More lets it write
  // more at once, which helps a store that is fast and far away.
  int64_t memory = 256 << 20;

  // A job with a save_every or `rescue` is a trainer: see Checkpointer::BeginTraining.
  //
  // When Checkpointer::ShouldSave is true: at each step that is a multiple of this,
  int64_t save_every_steps = 0;
  // once this long has passed on rank 0 since the last save,
  absl::Duration save_every_time = absl::InfiniteDuration();
  // and after any rank has had one of these signals. Their earlier handlers return at Close.
  std::vector<int> stop_on;

  // Hand snapshots, those of SaveAsync too, to a keeper process on each host, which commits the
  // last one however the job ends. All ranks must agree on this, and Join then waits for all of
  // them.
  bool rescue = false;
  // With `rescue`: the keepers of each group of up to five hosts also hold the parity of each
  // other's snapshots, so that any one host of a group may be lost.
  bool with_parity = false;
  // What is started as the keeper, unless TIEPOINT_KEEPER gives the address of one that is running.
  std::string keeper_program = "tiepointd";
};

// For any call that waits.
struct WaitOptions {
  // Replaces ConnectOptions::timeout.
  std::optional<absl::Duration> timeout;
  // Polled on the calling thread about every 50 ms. Returning true ends the call with kCancelled,
  // and a collective call on the other ranks with kAborted.
  std::function<bool()> interrupted;
  // Is told the bytes done and the total, on the calling thread: of the whole checkpoint in rank
  // 0's Save, and of the rank's own in a load.
  std::function<void(int64_t, int64_t)> on_progress;
};

// All ranks must agree on `overwrite` and `max_file_size`, and on `step` where they give one.
struct SaveOptions {
  std::optional<int64_t> step;
  // Joined over the ranks. The lowest rank that gives a metric decides its value.
  std::map<std::string, double> metrics;
  // Replace a checkpoint of the same name, atomically, unless it is pinned.
  bool overwrite = false;
  // Tensor bytes in one file. A larger tensor gets a file to itself.
  int64_t max_file_size = 5'000'000'000;
  WaitOptions wait;
  // For language bindings: SaveAsync calls it once on the saving thread, when all memory has been
  // copied and none has been sent. A failure fails the save on all ranks. It must not call the
  // Checkpointer.
  std::function<absl::Status()> on_copied;
  // With `overwrite`, also take the place of a link, or of a folder that is no checkpoint. These
  // files of that folder are removed, and the others move into the checkpoint.
  std::optional<std::vector<std::string>> replaces;
};

struct LoadOptions {
  // Refuse a load that has missing or unexpected names.
  bool strict = true;
  WaitOptions wait;
  // Without this, Loaded::values is None, and the saved plain values are not decoded.
  bool with_values = true;
  // Whether the destination is the state of the job's last snapshot, which the load then voids. By
  // default it is if the two share memory.
  std::optional<bool> voids_snapshot;
};

}  // namespace tiepoint

#endif  // TIEPOINT_CLIENT_OPTIONS_H_
