#ifndef TIEPOINT_SERVER_OPTIONS_H_
#define TIEPOINT_SERVER_OPTIONS_H_

#include <cstdint>
#include <memory>
#include <string>

#include "rpc/wire.h"
#include "store/storage.h"

namespace tiepoint {

struct ServerOptions {
  std::shared_ptr<Storage> storage;
  // The storage's root is the one run, whose name is empty. Otherwise each run is a folder in it.
  bool root_is_run = false;
  // Port 0 picks a free one.
  Address listen = {"127.0.0.1", 0};
  // If set, every call but health checks and reflection must carry it.
  std::string token;
  // For the windows of all saves, and for the payloads on their way into them.
  int64_t memory = 256 << 20;
  // For saves that do not say. 0 keeps all.
  int keep_last = 0;
  bool log_saves = false;

  // A window is a whole number of blocks, and a block a multiple of kDirectAlignment.
  int64_t block_size = 256 << 10;
  int64_t window_size = 4 << 20;
  // The most that one save has open. Each has a thread, so this is also the disk's queue depth.
  int windows_per_save = 14;
};

}  // namespace tiepoint

#endif  // TIEPOINT_SERVER_OPTIONS_H_
