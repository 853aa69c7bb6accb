#ifndef TIEPOINT_STORE_FORMAT_STRIPPED_FILES_H_
#define TIEPOINT_STORE_FORMAT_STRIPPED_FILES_H_

#include <cstddef>
#include <cstdint>
#include <set>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "store/format/stored_checkpoint.h"
#include "store/format/verify.h"
#include "tiepoint/v1/manifest.pb.h"

namespace tiepoint {

// Fills its argument with a file's next bytes.
using FillBytes = absl::FunctionRef<absl::Status(std::span<std::byte>)>;
using PutFile = absl::FunctionRef<absl::Status(const std::string& path, int64_t size, FillBytes)>;

// For bytes that are in memory.
absl::Status PutBytes(PutFile put, const std::string& path, std::string_view bytes);

// Writes the files that `whole` needs to do without its training state: new side files, and one for
// those of its models' tensors that lie among that state. Their bytes depend on `whole` alone.
// Returns the manifest that lists them, which still has the id of `whole`.
absl::StatusOr<v1::Manifest> WriteStrippedFiles(const StoredCheckpoint& whole, PutFile put,
                                                const ProgressFn& progress);

// The files that the manifest does not list, and that an unfinished strip may have left.
std::set<std::string> StraysOf(const v1::Manifest& manifest);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FORMAT_STRIPPED_FILES_H_
