#ifndef TIEPOINT_SERVER_OPTIONS_H_
#define TIEPOINT_SERVER_OPTIONS_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "rpc/wire.h"
#include "store/storage.h"
#include "tiepoint/v1/common.pb.h"

namespace tiepoint {

// How one save has ended.
struct SaveRecord {
  std::string run;
  std::string name;
  int world_size = 0;
  absl::Status status;
  int64_t bytes = 0;
  int writers = 0;
  absl::Duration waiting;  // from the first rank to the last
  absl::Duration planning;
  absl::Duration total;  // from the last rank to the verdict
};

// As PEM text.
struct TlsOptions {
  std::string certificate;
  std::string key;
  // If set, clients must show a certificate that it has signed.
  std::string client_ca;
};

struct ServerOptions {
  std::shared_ptr<Storage> storage;
  // The storage's root is the one run, whose name is empty. Otherwise each run is a folder in it.
  bool root_is_run = false;
  // Port 0 picks a free one.
  Address listen = {"127.0.0.1", 0};
  // server/access.h says whom these four let in.
  std::string token;
  std::string read_only_token;
  std::optional<TlsOptions> tls;
  bool insecure = false;

  // Serve only as a writer of this coordinator, presenting `token` to it.
  std::optional<Address> writer_of;
  // Where ranks reach that writer. By default the address that the coordinator sees.
  std::string advertised_host;
  // Whether a coordinator is one of its own writers.
  bool writes = true;

  // For the windows of all saves, and for the payloads on their way into them.
  int64_t memory = 256 << 20;
  // For saves that give no rule.
  v1::Retention retention;
  // What the storage was found to lack at the start. Each job that may save is warned of it.
  absl::Status unfit;
  // Called for each save, from any thread. It must not block.
  std::function<void(const SaveRecord&)> on_save;

  // A window is a whole number of blocks, and a block a multiple of kDirectAlignment. An object
  // store gets windows of 8 MiB at least.
  int64_t block_size = 256 << 10;
  int64_t window_size = 4 << 20;
  // The most windows that one save has open. Each has a thread, so this is also the disk's queue
  // depth. With 0 it follows `memory`.
  int windows_per_save = 0;

  // Further jobs and saves are refused.
  int max_jobs = 4096;
  int max_saves = 256;
  // How long a rank whose stream has broken has to come back, before it is taken for dead.
  absl::Duration rank_grace = absl::Seconds(2);
  // How long a verdict waits for pruning, so that the run usually lists as pruned once a save has
  // returned. A quarter of the call's timeout, if that is less.
  absl::Duration prune_wait = absl::Seconds(2);
  // How long a writer may be silent.
  absl::Duration writer_grace = absl::Seconds(10);
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_OPTIONS_H_
