#include "server/coordinator/write_scheduler.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/status_macros.h"
#include "base/status_proto.h"
#include "base/text.h"
#include "rpc/status.h"
#include "shard/describe.h"

namespace tiepoint {
namespace {

constexpr size_t kPlanPartBytes = 1 << 20;

std::string NameOf(const WriterHandle& writer) {
  return absl::StrCat("the writer at ", writer.address);
}

absl::Status Unfit(const WriterHandle& writer) {
  return absl::InternalError(absl::StrCat(NameOf(writer), " wrote what it was not given"));
}

bool IsBelow(int64_t index, size_t count) { return index >= 0 && std::cmp_less(index, count); }

}  // namespace

WriteScheduler::WriteScheduler(const ServerOptions& options, WriterRegistry& registry,
                               const WriterRegistry::Writers& writers, const WritePlan& write_plan,
                               absl::Duration timeout)
    : options_(options),
      registry_(registry),
      writers_(writers),
      write_plan_(write_plan),
      // Shorter than a beat, so that a writer's reports also serve as its signs of life.
      report_interval_(std::min(timeout / 8, WriterRegistry::BeatAmong(writers.size()) * 0.9)),
      progress_(writers.size()),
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
  v1::EnlistResponse order;
  v1::Share& share = *order.mutable_share();
  share.set_job(job);
  share.set_block_size(options_.block_size);
  // Two writers of one host may trade shares when one of them joins again.
  share.set_plan_id(absl::StrCat(write_plan_.id(), "/", writer));
  share.set_report_interval_ms(absl::ToInt64Milliseconds(report_interval_));
  share.set_windows(write_plan_.shares()[writer].windows.count);
  share.set_folder(attempt.folder());
  for (const int number : write_plan_.shares()[writer].files) {
    const std::string& upload = attempt.files()[number].upload;
    if (upload.empty()) break;
    share.add_uploads(upload);
  }
  Send(writer, std::move(order));
}

void WriteScheduler::SendPlan(int writer) const {
  for (std::string_view rest = write_plan_.shares()[writer].plan; !rest.empty();) {
    v1::EnlistResponse order;
    order.mutable_plan()->set_text(rest.substr(0, kPlanPartBytes));
    rest.remove_prefix(order.plan().text().size());
    order.mutable_plan()->set_is_last(rest.empty());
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
  if (news.note && !news.note->has_done()) {
    const v1::EnlistRequest& note = *news.note;
    if (note.has_ready() && !std::exchange(progress.ready, true)) {
      ++ready_;
      if (!note.ready().has_plan()) SendPlan(news.writer);
    }
    return note.has_garbled() ? Blame(news.writer, note.garbled())
                              : Record(news.writer, note.written());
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
  if (progress.ready && progress.written == write_plan_.shares()[news.writer].windows)
    return absl::OkStatus();
  return absl::InternalError(absl::StrCat(NameOf(writer), " did not write exactly its share"));
}

// Joining is linear, so the parts of a block or of a tensor can be added in any order.
absl::Status WriteScheduler::Record(int writer, const v1::Written& written) {
  const std::vector<int>& numbers = write_plan_.shares()[writer].files;
  const auto unfit = [&] { return Unfit(*writers_[writer]); };
  const int windows = written.files_size();
  if (written.begins_size() != windows || written.sizes_size() != windows ||
      written.tensor_counts_size() != windows ||
      written.placements_size() != written.tensors_size()) {
    return unfit();
  }
  int blocks = 0;
  int tensors = 0;
  int64_t bytes = 0;
  for (int i = 0; i < windows; ++i) {
    if (!IsBelow(written.files(i), numbers.size())) return unfit();
    const int number = numbers[written.files(i)];
    const int64_t file_size = write_plan_.plan().files.files[number].size;
    const int64_t begin = written.begins(i);
    if (!IsBelow(begin, file_size + 1) || !IsBelow(written.sizes(i), file_size - begin + 1))
      return unfit();
    const ByteRange range{begin, begin + written.sizes(i)};
    WrittenFile& file = files_[number];
    for (int64_t block = begin / options_.block_size; block * options_.block_size < range.end;
         ++block) {
      if (blocks == written.blocks_size()) return unfit();
      file.blocks[block] ^= written.blocks(blocks++);
    }
    for (int left = written.tensor_counts(i); left > 0; --left, ++tensors) {
      if (tensors == written.tensors_size() ||
          !IsBelow(written.placements(tensors), file.placements.size())) {
        return unfit();
      }
      file.placements[written.placements(tensors)] ^= written.tensors(tensors);
    }
    progress_[writer].written.Add(number, range);
    bytes += range.size();
  }
  if (blocks != written.blocks_size() || tensors != written.tensors_size()) return unfit();
  for (const v1::Written::Receipt& receipt : written.receipts()) {
    if (!IsBelow(receipt.file(), numbers.size()) ||
        !IsBelow(receipt.begin(),
                 write_plan_.plan().files.files[numbers[receipt.file()]].size + 1)) {
      return unfit();
    }
    std::vector<std::string>& receipts = files_[numbers[receipt.file()]].receipts;
    const size_t part = receipt.begin() / options_.window_size;
    receipts.resize(std::max(receipts.size(), part + 1));
    receipts[part] = receipt.text();
  }
  bytes_written_ += bytes;
  return absl::OkStatus();
}

absl::Status WriteScheduler::Blame(int writer, const v1::EnlistRequest::Garbled& garbled) const {
  const WriterHandle& handle = *writers_[writer];
  const std::vector<int>& numbers = write_plan_.shares()[writer].files;
  if (!IsBelow(garbled.file(), numbers.size())) return Unfit(handle);
  const auto& [merge, files] = write_plan_.plan();
  const std::vector<Placement>& placements = files.files[numbers[garbled.file()]].placements;
  if (!IsBelow(garbled.placement(), placements.size())) return Unfit(handle);
  const Placement& placement = placements[garbled.placement()];
  const MergedTensor& tensor = merge.tensors()[placement.tensor];
  const absl::Status status = absl::DataLossError(absl::StrCat(
      "the bytes of ", DescribeTensor(tensor.part, tensor.names[placement.name].name), " from ",
      FormatRanks({garbled.ranks().begin(), garbled.ranks().end()}),
      " do not match their checksum; they were changed during the save or damaged on the way"));
  return handle.address.empty() ? status : InContext(NameOf(handle), status);
}

// Has the writers let go of the files, so that the room is free when the ranks hear of the failure.
// A writer that goes on regardless can harm only the files of this attempt, which will never be
// committed.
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
