#include "server/writer/share_writer.h"

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/time/time.h"
#include "base/parallel.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "base/status_proto.h"

namespace tiepoint {
namespace {

void SendAsk(ShareWriter::RankOutbox& outbox, const v1::Ask& ask) {
  v1::TransferResponse response;
  *response.mutable_ask() = ask;
  outbox.Send(std::move(response));
}

}  // namespace

ShareWriter::ShareWriter(const ServerOptions& options, v1::Share share, Notify notify)
    : options_(options),
      share_(std::move(share)),
      notify_(std::move(notify)),
      reporter_(notify_, std::chrono::milliseconds(share_.report_interval_ms())),
      most_filling_(std::max(2, static_cast<int>(std::thread::hardware_concurrency()))),
      unfilled_(share_.windows()) {}

absl::Status ShareWriter::Run(PoolBudget& budget) {
  if (share_.block_size() < 1 || options_.window_size % share_.block_size() != 0 ||
      share_.windows() < 1) {
    return absl::InvalidArgumentError("the share is malformed");
  }
  TP_ASSIGN_OR_RETURN(std::unique_ptr<WindowPool> pool, AwaitPool(budget));
  TP_RETURN_IF_ERROR(AwaitPlan(pool->kept_plan()));
  files_ = std::vector<OpenFile>(plan_->files().size());
  for (const WindowPlan& window : plan_->windows()) ++files_[window.file].windows_left;
  // The coordinator knows the job's timeout, and cancels the share when that has passed.
  const RetryScope retries({.timeout = absl::InfiniteDuration(),
                            .given_up =
                                [this] {
                                  const absl::MutexLock lock(mutex_);
                                  return !failure_.ok();
                                },
                            .on_try =
                                [this](const absl::Status& outcome) {
                                  if (outcome.ok()) return;
                                  v1::EnlistRequest note;
                                  *note.mutable_retrying() = ToProto(outcome);
                                  notify_(std::move(note));
                                }});
  const absl::Status status = ParallelFor(
      share_.windows(), pool->windows(),
      [&](size_t, int slot) {
        const absl::Status result = WriteWindow(*pool, slot);
        if (!result.ok()) Cancel(result);
        return result;
      },
      [&] {
        reporter_.Tick([&] { return AwaitedRanks(); });
        return absl::OkStatus();
      });
  files_.clear();
  // After a failure, a rank that never answered might yet copy into the pool, so it is retired.
  TP_RETURN_IF_ERROR(status);
  reporter_.Flush();
  budget.Keep(share_.job(), std::move(pool));
  return absl::OkStatus();
}

absl::Status ShareWriter::AwaitPlan(KeptPlan& kept) {
  const bool has_plan = kept.windows != nullptr && kept.id == share_.plan_id();
  v1::EnlistRequest ready;
  ready.mutable_ready()->set_has_plan(has_plan);
  notify_(std::move(ready));
  if (!has_plan) {
    kept = {};
    std::string text;
    {
      const auto has_news = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
        return plan_so_far_.is_last() || !failure_.ok();
      };
      const absl::MutexLock lock(mutex_, absl::Condition(&has_news));
      TP_RETURN_IF_ERROR(failure_);
      text = std::move(*plan_so_far_.mutable_text());
    }
    absl::StatusOr<ShareWindows> windows = ShareWindows::Of(share_, text, options_.window_size);
    if (!windows.ok()) Cancel(windows.status());
    TP_RETURN_IF_ERROR(windows.status());
    kept = {share_.plan_id(), std::make_shared<const ShareWindows>(*std::move(windows))};
  }
  plan_ = kept.windows;
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<WindowPool>> ShareWriter::AwaitPool(PoolBudget& budget) {
  const auto failed = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !failure_.ok(); };
  for (;;) {
    TP_ASSIGN_OR_RETURN(std::unique_ptr<WindowPool> pool,
                        budget.TryTake(share_.job(), share_.windows()));
    const absl::MutexLock lock(mutex_);
    if (pool != nullptr) {
      slots_.resize(pool->windows());
      offer_.mutable_pool()->set_socket(pool->memory().socket_name());
      offer_.mutable_pool()->set_secret(pool->memory().secret());
      return pool;
    }
    if (mutex_.AwaitWithTimeout(absl::Condition(&failed), absl::Milliseconds(10))) return failure_;
  }
}

void ShareWriter::Add(const v1::EnlistResponse::PlanPart& part) {
  const absl::MutexLock lock(mutex_);
  plan_so_far_.mutable_text()->append(part.text());
  plan_so_far_.set_is_last(part.is_last());
}

absl::Status ShareWriter::WriteWindow(const WindowPool& pool, int slot) {
  TP_ASSIGN_OR_RETURN(const WindowPlan* plan, TakePlan());
  const int64_t pool_offset = slot * options_.window_size;
  Window window(*plan_, *plan, pool.memory().bytes().subspan(pool_offset), pool_offset);
  TP_RETURN_IF_ERROR(Fill(window, *plan, slot));
  std::optional<v1::EnlistRequest::Garbled> garbled;
  absl::StatusOr<v1::Written> written = window.Check(share_, garbled);
  if (garbled) {
    v1::EnlistRequest note;
    *note.mutable_garbled() = *std::move(garbled);
    notify_(std::move(note));
  }
  TP_RETURN_IF_ERROR(written.status());
  TP_RETURN_IF_ERROR(Store(*plan, window, *written));
  reporter_.Add(*written);
  return absl::OkStatus();
}

absl::StatusOr<const WindowPlan*> ShareWriter::TakePlan() {
  const std::vector<WindowPlan>& windows = plan_->windows();
  const auto may_start = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !failure_.ok() || std::ssize(filling_) < most_filling_ ||
           !filling_.contains(windows[next_window_].lead_rank);
  };
  const absl::MutexLock lock(mutex_, absl::Condition(&may_start));
  TP_RETURN_IF_ERROR(failure_);
  filling_.insert(windows[next_window_].lead_rank);
  return &windows[next_window_++];
}

absl::Status ShareWriter::Fill(Window& window, const WindowPlan& plan, int slot_number) {
  const absl::MutexLock lock(mutex_);
  Slot& slot = slots_[slot_number];
  slot.window = plan.number;
  const absl::Cleanup vacate = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    slot = {};
    filling_.erase(filling_.find(plan.lead_rank));
  };
  for (const auto& [rank, ask] : window.asks()) {
    slot.awaited[rank] = &ask;
    if (const auto found = ranks_.find(rank); found != ranks_.end()) SendAsk(*found->second, ask);
  }
  const auto has_news = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !slot.answers.empty() || !failure_.ok();
  };
  while (!slot.awaited.empty() || !slot.answers.empty()) {
    mutex_.Await(absl::Condition(&has_news));
    TP_RETURN_IF_ERROR(failure_);
    auto [rank, answer] = std::move(slot.answers.front());
    slot.answers.pop_front();
    mutex_.unlock();
    const absl::Status accepted = window.Accept(rank, answer);
    answer.Clear();
    mutex_.lock();
    TP_RETURN_IF_ERROR(accepted);
  }
  if (--unfilled_ == 0) DismissRanks();
  return absl::OkStatus();
}

absl::Status ShareWriter::Store(const WindowPlan& plan, const Window& window,
                                v1::Written& written) {
  OpenFile& open = files_[plan.file];
  {
    const absl::MutexLock lock(open.mutex);
    if (open.file == nullptr) {
      TP_ASSIGN_OR_RETURN(
          open.file, options_.storage->Reopen(plan_->FileOf(share_, plan), options_.window_size));
    }
  }
  TP_RETURN_IF_ERROR(open.file->WriteAt(plan.range.begin, window.bytes()));
  if (const std::string text = open.file->Receipt(plan.range.begin); !text.empty()) {
    v1::Written::Receipt& receipt = *written.add_receipts();
    receipt.set_file(plan.file);
    receipt.set_begin(plan.range.begin);
    receipt.set_text(text);
  }
  const absl::MutexLock lock(open.mutex);
  return --open.windows_left == 0 ? open.file->Finish() : absl::OkStatus();
}

void ShareWriter::Cancel(const absl::Status& cause) {
  const absl::MutexLock lock(mutex_);
  failure_.Update(cause);
  DismissRanks();
}

void ShareWriter::DismissRanks() {
  for (const auto& [rank, outbox] : ranks_) outbox->Close(absl::OkStatus());
  ranks_.clear();
}

void ShareWriter::Attach(const v1::Attach& attach, const std::shared_ptr<RankOutbox>& outbox) {
  const int rank = attach.rank();
  const absl::MutexLock lock(mutex_);
  if (slots_.empty() || unfilled_ == 0 || !failure_.ok()) return outbox->Close(absl::OkStatus());
  if (const auto old = std::exchange(ranks_[rank], outbox)) {
    old->Close(absl::UnavailableError("the rank has attached again"));
  }
  if (attach.reads_ahead()) most_filling_ = static_cast<int>(slots_.size());
  outbox->Send(offer_);
  for (const Slot& slot : slots_) {
    if (const auto found = slot.awaited.find(rank); found != slot.awaited.end()) {
      SendAsk(*outbox, *found->second);
    }
  }
}

void ShareWriter::Deliver(int rank, const RankOutbox* from, v1::Answer answer) {
  const absl::MutexLock lock(mutex_);
  // Ignore a late answer from a replaced stream, as its window has been asked for again. If it
  // counted, the rank would copy its second answer into a buffer that has gone on to another
  // window.
  if (const auto found = ranks_.find(rank); found == ranks_.end() || found->second.get() != from)
    return;
  if (!answer.payload().empty()) most_filling_ = static_cast<int>(slots_.size());
  for (Slot& slot : slots_) {
    if (slot.window == answer.window() && slot.awaited.erase(rank) > 0) {
      slot.answers.emplace_back(rank, std::move(answer));
      return;
    }
  }
}

std::vector<int> ShareWriter::AwaitedRanks() const {
  std::set<int> ranks;
  const absl::MutexLock lock(mutex_);
  for (const Slot& slot : slots_) {
    for (const auto& [rank, ask] : slot.awaited) ranks.insert(rank);
  }
  return {ranks.begin(), ranks.end()};
}

}  // namespace tiepoint
