#include "tiepoint/copy/copying.h"

#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "base/status_macros.h"
#include "client/embedded/bootstrap.h"
#include "client/run/follower.h"
#include "copy/copy.h"
#include "copy/mirror.h"
#include "google/protobuf/util/time_util.h"

namespace tiepoint {
namespace {

class Following : public CommitStream {
 public:
  Following(std::shared_ptr<RunBackend> run, int held, std::optional<v1::Manifest> after)
      : follower_(std::move(run), held, std::move(after)) {}

  absl::StatusOr<Info> Next(const WaitOptions& wait) override { return follower_.Next(wait); }

 private:
  Follower follower_;
};

class Mirroring : public CommitStream {
 public:
  explicit Mirroring(std::unique_ptr<Mirror> mirror) : mirror_(std::move(mirror)) {}

  absl::StatusOr<Info> Next(const WaitOptions& wait) override {
    return mirror_->CopyNext(wait, ProgressOf(wait));
  }

 private:
  const std::unique_ptr<Mirror> mirror_;
};

}  // namespace

absl::StatusOr<Info> CopyCheckpoint(const Checkpoint& source, std::string_view target,
                                    const CopyOptions& options) {
  ConnectOptions connect = options.connect;
  connect.timeout = options.wait.timeout.value_or(connect.timeout);
  return Copy(source, std::string(target), options.name.empty() ? source.info().name : options.name,
              connect, options.overwrite, ProgressOf(options.wait));
}

absl::StatusOr<std::unique_ptr<CommitStream>> CommitStream::Follow(std::string_view run,
                                                                   const ConnectOptions& connect,
                                                                   const std::optional<Info>& after,
                                                                   int hold) {
  if (hold < -1 || hold == std::numeric_limits<int>::max())
    return absl::InvalidArgumentError("`hold` is out of range");
  std::optional<v1::Manifest> last;
  if (after) {
    last.emplace().set_sequence(after->sequence);
    *last->mutable_time() =
        google::protobuf::util::TimeUtil::MicrosecondsToTimestamp(absl::ToUnixMicros(after->time));
  }
  TP_ASSIGN_OR_RETURN(auto backend, MakeBackend(run, connect));
  return std::make_unique<Following>(std::move(backend), hold + 1, std::move(last));
}

absl::StatusOr<std::unique_ptr<CommitStream>> CommitStream::MirrorTo(std::string_view run,
                                                                     std::string_view target,
                                                                     const JobOptions& options) {
  TP_ASSIGN_OR_RETURN(auto mirror, Mirror::Between(std::string(run), std::string(target),
                                                   options.connect, RetentionOf(options)));
  return std::make_unique<Mirroring>(std::move(mirror));
}

}  // namespace tiepoint
