#include "store/shared_file_probe.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/posix.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/names.h"

namespace tiepoint {
namespace {

// Large enough to be written as a window is, and aligned no better than a cut between two hosts.
constexpr int64_t kHalf = 320 << 10;

absl::StatusOr<std::unique_ptr<WritableFile>> WriteHalf(Storage& storage, const std::string& path,
                                                        int half) {
  TP_ASSIGN_OR_RETURN(const Mapping buffer, Mapping::Create(kHalf));
  std::ranges::fill(buffer.bytes(), static_cast<std::byte>('1' + half));
  TP_ASSIGN_OR_RETURN(auto file, storage.Reopen({path, 2 * kHalf}, kHalf));
  TP_RETURN_IF_ERROR(file->WriteAt(half * kHalf, buffer.bytes()));
  return file;
}

}  // namespace

SharedFileProbe::SharedFileProbe(Storage& storage)
    : storage_(storage), path_(JoinPath(kProbeFolder, RandomId())) {}

SharedFileProbe::~SharedFileProbe() {
  file_.reset();
  storage_.Remove(path_).IgnoreError();
}

absl::StatusOr<std::unique_ptr<SharedFileProbe>> SharedFileProbe::Begin(Storage& storage) {
  std::unique_ptr<SharedFileProbe> probe(new SharedFileProbe(storage));
  TP_RETURN_IF_ERROR(storage.Create(probe->path_, 2 * kHalf).status());
  TP_ASSIGN_OR_RETURN(probe->file_, WriteHalf(storage, probe->path_, 0));
  return probe;
}

absl::Status SharedFileProbe::WriteSecondHalf(Storage& storage, const std::string& path) {
  std::string_view name = path;
  if (!absl::ConsumePrefix(&name, absl::StrCat(kProbeFolder, "/")) || !CheckName("", name).ok())
    return absl::InvalidArgumentError(absl::StrCat(Quote(path), " is not the path of a probe"));
  TP_ASSIGN_OR_RETURN(const auto file, WriteHalf(storage, path, 1));
  return file->Finish();
}

absl::Status SharedFileProbe::Finish() {
  const absl::Status read = [&]() -> absl::Status {
    TP_RETURN_IF_ERROR(std::exchange(file_, nullptr)->Finish());
    TP_ASSIGN_OR_RETURN(const auto file, storage_.Open(path_, Caching::kCached));
    TP_ASSIGN_OR_RETURN(const std::string bytes, ReadAll(*file, 2 * kHalf));
    if (bytes == std::string(kHalf, '1') + std::string(kHalf, '2')) return absl::OkStatus();
    return absl::DataLossError("one host's bytes were lost");
  }();
  if (read.ok()) return read;
  return absl::FailedPreconditionError(
      absl::StrCat("the file system of ", Quote(storage_.Locate("")),
                   " does not keep what two hosts write to one file: ", read.message()));
}

}  // namespace tiepoint
