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

// How many windows a writer is told of before it has written them.
constexpr int64_t kPlansAhead = 64;

std::string NameOf(const WriterHandle& writer) {
  return absl::StrCat("the writer at ", writer.address);
}

}  // namespace

WriteScheduler::WriteScheduler(const ServerOptions& options, WriterRegistry& registry,
                               const WriterRegistry::Writers& writers, const WritePlan& write_plan)
    : options_(options),
      registry_(registry),
      writers_(writers),
      write_plan_(write_plan),
      progress_(writers.size()),
      written_(write_plan.windows().size()),
      awaited_(writers.size()) {}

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
  return Assemble();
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
  const auto found =
      std::ranges::find(writers_, from, [](const auto& writer) { return writer.get(); });
  if (found == writers_.end()) return;
  const int writer = static_cast<int>(found - writers_.begin());
  const absl::MutexLock lock(mutex_);
  if (note == nullptr) {
    news_.push_back({writer});
  } else if (note->has_awaiting()) {
    awaited_[writer].assign(note->awaiting().ranks().begin(), note->awaiting().ranks().end());
  } else if (note->has_retrying()) {
    storage_fault_ = FromProto(note->retrying());
  } else {
    if (note->has_written()) storage_fault_ = absl::OkStatus();
    if (note->has_done()) awaited_[writer].clear();
    news_.push_back({writer, std::move(*note)});
  }
}

void WriteScheduler::Send(int writer, v1::EnlistResponse order) const {
  order.set_attempt(attempt_);
  writers_[writer]->send(std::move(order));
}

void WriteScheduler::SendShare(int writer, const Attempt& attempt, const std::string& job) {
  const auto [first, end] = write_plan_.shares()[writer];
  v1::EnlistResponse order;
  v1::Share& share = *order.mutable_share();
  share.set_job(job);
  share.set_block_size(options_.block_size);
  v1::Share::File* file = nullptr;
  for (int64_t window = first; window < end; ++window) {
    const WritePlan::FileRange& place = write_plan_.windows()[window];
    if (file == nullptr || place.range.begin == 0) {
      const SharedFile& shared = attempt.files()[place.file];
      file = share.add_files();
      file->set_path(shared.path);
      file->set_size(shared.size);
      file->set_upload(shared.upload);
    }
    file->set_windows(file->windows() + 1);
  }
  Send(writer, std::move(order));
  progress_[writer].next = first;
  SendPlans(writer);
}

void WriteScheduler::SendPlans(int writer) {
  const auto [first, end] = write_plan_.shares()[writer];
  Progress& progress = progress_[writer];
  for (; progress.next < std::min(first + progress.written + kPlansAhead, end); ++progress.next) {
    v1::EnlistResponse order;
    *order.mutable_window() = write_plan_.Describe(writer, progress.next);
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
    TP_RETURN_IF_ERROR(Take(std::move(news)));
    if (ready_ == std::ssize(writers_) && !std::exchange(told, true)) on_ready();
  }
  return absl::OkStatus();
}

absl::Status WriteScheduler::Take(News news) {
  const WriterHandle& writer = *writers_[news.writer];
  Progress& progress = progress_[news.writer];
  if (progress.ended) return absl::OkStatus();
  if (news.note && news.note->has_written())
    return Record(news.writer, *news.note->mutable_written());
  if (news.note && !news.note->has_done()) {
    if (news.note->has_ready() && !std::exchange(progress.ready, true)) ++ready_;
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
  const auto [first, end] = write_plan_.shares()[news.writer];
  if (progress.ready && progress.written == end - first) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(NameOf(writer), " stopped short of its share"));
}

absl::Status WriteScheduler::Record(int writer, v1::Written& written) {
  const int64_t window = written.window();
  const auto unfit = [&] {
    return absl::InternalError(
        absl::StrCat(NameOf(*writers_[writer]), " wrote what it was not given"));
  };
  if (window < write_plan_.shares()[writer].first || window >= progress_[writer].next ||
      written_[window])
    return unfit();
  const WritePlan::FileRange& place = write_plan_.windows()[window];
  if (written.blocks_size() !=
          (place.range.size() + options_.block_size - 1) / options_.block_size ||
      written.segments_size() != std::ssize(write_plan_.SegmentsOf(place))) {
    return unfit();
  }
  written_[window] = std::move(written);
  bytes_written_ += place.range.size();
  ++progress_[writer].written;
  SendPlans(writer);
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

std::vector<WrittenFile> WriteScheduler::Assemble() {
  std::vector<WrittenFile> files;
  for (const PlannedFile& planned : write_plan_.plan().files.files) {
    files.emplace_back().placements.resize(planned.placements.size());
  }
  for (size_t window = 0; window < written_.size(); ++window) {
    const WritePlan::FileRange& place = write_plan_.windows()[window];
    const v1::Written written = *std::exchange(written_[window], std::nullopt);
    WrittenFile& file = files[place.file];
    file.blocks.insert(file.blocks.end(), written.blocks().begin(), written.blocks().end());
    if (!written.receipt().empty()) file.receipts.push_back(written.receipt());
    for (int i = 0; const WritePlan::Segment& segment : write_plan_.SegmentsOf(place)) {
      uint64_t& checksum = file.placements[segment.placement];
      checksum = JoinChecksums(checksum, written.segments(i++), segment.in_tensor.size());
    }
  }
  return files;
}

}  // namespace tiepoint
