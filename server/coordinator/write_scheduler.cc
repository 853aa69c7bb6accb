#include "server/coordinator/write_scheduler.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "rpc/status.h"
#include "shard/geometry/checksum.h"

namespace tiepoint {
namespace {

// The fewest windows that a writer is told of before it has written them.
constexpr int64_t kPlansAhead = 64;

std::string NameOf(const WriterHandle& writer) {
  return absl::StrCat("the writer at ", writer.address);
}

}  // namespace

WriteScheduler::WriteScheduler(const ServerOptions& options, WriterRegistry& registry,
                               const WriterRegistry::Writers& writers, const WritePlan& write_plan,
                               absl::Duration timeout)
    : options_(options),
      registry_(registry),
      writers_(writers),
      write_plan_(write_plan),
      report_interval_(std::min(timeout / 8, absl::Milliseconds(500))),
      progress_(writers.size()),
      is_written_(write_plan.windows().size()),
      awaited_(writers.size()) {
  for (int writer = 0; writer < std::ssize(writers); ++writer)
    numbers_[writers[writer].get()] = writer;
  for (const PlannedFile& planned : write_plan.plan().files.files) {
    WrittenFile& file = files_.emplace_back();
    file.blocks.resize((planned.size + options.block_size - 1) / options.block_size);
    file.placements.resize(planned.placements.size());
  }
}

absl::StatusOr<std::vector<WrittenFile>> WriteScheduler::Run(const Attempt& attempt,
                                                             const std::string& job,
                                                             const std::function<void()>& on_ready,
                                                             const std::function<void()>& on_loss) {
  attempt_ = attempt.id();
  registry_.Subscribe(attempt_, writers_, std::bind_front(&WriteScheduler::Post, this));
  for (int writer = 0; writer < std::ssize(writers_); ++writer) SendShare(writer, attempt, job);
  const absl::Status status = Gather(on_ready);
  if (lost_a_writer_) on_loss();
  if (!status.ok()) WindDown();
  registry_.Unsubscribe(attempt_);
  TP_RETURN_IF_ERROR(status);
  return std::move(files_);
}

void WriteScheduler::Cancel(const absl::Status& cause) {
  const absl::MutexLock lock(mutex_);
  cancelled_.Update(cause);
}

std::vector<int> WriteScheduler::AwaitedRanks() const {
  const absl::MutexLock lock(mutex_);
  std::set<int> ranks;
  for (const std::vector<int>& some : awaited_) ranks.insert(some.begin(), some.end());
  return {ranks.begin(), ranks.end()};
}

absl::Status WriteScheduler::storage_fault() const {
  const absl::MutexLock lock(mutex_);
  return storage_fault_;
}

void WriteScheduler::Post(const WriterHandle* from, v1::EnlistRequest* note) {
  const auto found = numbers_.find(from);
  if (found == numbers_.end()) return;
  const int writer = found->second;
  const absl::MutexLock lock(mutex_);
  if (note == nullptr) {
    news_.push_back({writer});
  } else if (note->has_awaiting()) {
    awaited_[writer].assign(note->awaiting().ranks().begin(), note->awaiting().ranks().end());
  } else if (note->has_retrying()) {
    storage_fault_ = FromProto(note->retrying());
    if (log_) log_(absl::StrCat("retrying: ", storage_fault_.message()));
  } else {
    if (note->has_batch()) storage_fault_ = absl::OkStatus();
    if (note->has_done()) awaited_[writer].clear();
    news_.push_back({writer, std::move(*note)});
  }
}

void WriteScheduler::Send(int writer, v1::EnlistResponse order) const {
  order.set_attempt(attempt_);
  writers_[writer]->send(std::move(order));
}

void WriteScheduler::SendShare(int writer, const Attempt& attempt, const std::string& job) {
  v1::EnlistResponse order;
  v1::Share& share = *order.mutable_share();
  share.set_job(job);
  share.set_block_size(options_.block_size);
  // Two writers of one host may trade shares when one of them joins again.
  share.set_plan_id(absl::StrCat(write_plan_.id(), "/", writer));
  share.set_report_interval_ms(absl::ToInt64Milliseconds(report_interval_));
  for (const auto& [number, windows] : write_plan_.shares()[writer].files) {
    const SharedFile& shared = attempt.files()[number];
    v1::Share::File& file = *share.add_files();
    file.set_path(shared.path);
    file.set_size(shared.size);
    file.set_upload(shared.upload);
    file.set_windows(windows);
  }
  Send(writer, std::move(order));
}

void WriteScheduler::SendPlans(int writer) {
  const std::vector<int64_t>& windows = write_plan_.shares()[writer].windows;
  Progress& progress = progress_[writer];
  while (progress.planned <
         std::min(progress.written + progress.plans_ahead, std::ssize(windows))) {
    v1::EnlistResponse order;
    *order.mutable_window() = write_plan_.Describe(writer, windows[progress.planned++]);
    Send(writer, std::move(order));
  }
}

absl::Status WriteScheduler::Gather(const std::function<void()>& on_ready) {
  const auto has_news = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !news_.empty() || !cancelled_.ok();
  };
  for (bool told = false; ended_ < std::ssize(writers_);) {
    News news;
    {
      const absl::MutexLock lock(mutex_, absl::Condition(&has_news));
      TP_RETURN_IF_ERROR(cancelled_);
      news = std::move(news_.front());
      news_.pop_front();
    }
    TP_RETURN_IF_ERROR(Take(news));
    if (ready_ == std::ssize(writers_) && !std::exchange(told, true)) on_ready();
  }
  return absl::OkStatus();
}

absl::Status WriteScheduler::Take(const News& news) {
  const WriterHandle& writer = *writers_[news.writer];
  Progress& progress = progress_[news.writer];
  if (progress.ended) return absl::OkStatus();
  const int64_t windows = std::ssize(write_plan_.shares()[news.writer].windows);
  if (news.note && !news.note->has_done()) {
    const v1::EnlistRequest& note = *news.note;
    if (note.has_ready() && !std::exchange(progress.ready, true)) {
      ++ready_;
      progress.planned = note.ready().has_plans() ? windows : 0;
      progress.plans_ahead = std::max(kPlansAhead, int64_t{4} * note.ready().depth());
    }
    for (const v1::Written& written : note.batch().written()) {
      TP_RETURN_IF_ERROR(Record(news.writer, written));
    }
    SendPlans(news.writer);
    return absl::OkStatus();
  }
  progress.ended = true;
  ++ended_;
  // A writer that is stopping says so before its stream ends.
  const absl::Status done = news.note ? FromProto(news.note->done()) : absl::OkStatus();
  if (!news.note || (!writer.address.empty() && IsConnectionLost(done))) {
    lost_a_writer_ = true;
    return absl::UnavailableError(absl::StrCat(NameOf(writer), " has died or been cut off"));
  }
  if (!done.ok()) return writer.address.empty() ? done : InContext(NameOf(writer), done);
  if (progress.ready && progress.written == windows) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(NameOf(writer), " stopped short of its share"));
}

absl::Status WriteScheduler::Record(int writer, const v1::Written& written) {
  const int64_t window = written.window();
  const auto unfit = [&] {
    return absl::InternalError(
        absl::StrCat(NameOf(*writers_[writer]), " wrote what it was not given"));
  };
  if (window < 0 || window >= std::ssize(is_written_) || is_written_[window]) return unfit();
  const PlacedWindow& place = write_plan_.windows()[window];
  const std::vector<WritePlan::Segment> segments = write_plan_.SegmentsOf(place);
  const int64_t block_size = options_.block_size;
  const int64_t first_block = place.range.begin / block_size;
  if (place.writer != write_plan_.shares()[writer].writer ||
      written.blocks_size() != ((place.range.end + block_size - 1) / block_size) - first_block ||
      written.segments_size() != std::ssize(segments)) {
    return unfit();
  }
  // Joining is linear, so the parts of a block or of a tensor can be added in any order.
  const auto& [merge, files] = write_plan_.plan();
  WrittenFile& file = files_[place.file];
  for (int64_t block = first_block; const uint64_t checksum : written.blocks()) {
    const int64_t block_end = std::min((block + 1) * block_size, files.files[place.file].size);
    file.blocks[block++] ^=
        JoinChecksums(checksum, 0, std::max<int64_t>(block_end - place.range.end, 0));
  }
  if (!written.receipt().empty()) {
    const size_t part = place.range.begin / options_.window_size;
    file.receipts.resize(std::max(file.receipts.size(), part + 1));
    file.receipts[part] = written.receipt();
  }
  for (int i = 0; const auto& [placement, in_tensor] : segments) {
    const int64_t bytes =
        merge.tensors()[files.files[place.file].placements[placement].tensor].grid.bytes;
    file.placements[placement] ^= JoinChecksums(written.segments(i++), 0, bytes - in_tensor.end);
  }
  is_written_[window] = true;
  bytes_written_ += place.range.size();
  ++progress_[writer].written;
  return absl::OkStatus();
}

// So that the room is free when the ranks hear. A writer that goes on regardless can harm only the
// files of this attempt, which will never be committed.
void WriteScheduler::WindDown() {
  v1::EnlistResponse order;
  order.mutable_cancel();
  for (int writer = 0; writer < std::ssize(writers_); ++writer) Send(writer, order);
  const auto has_news = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !news_.empty(); };
  const absl::MutexLock lock(mutex_);
  while (ended_ < std::ssize(writers_) &&
         mutex_.AwaitWithTimeout(absl::Condition(&has_news), options_.writer_grace)) {
    const News& news = news_.front();
    if ((!news.note || news.note->has_done()) && !std::exchange(progress_[news.writer].ended, true))
      ++ended_;
    news_.pop_front();
  }
}

}  // namespace tiepoint
