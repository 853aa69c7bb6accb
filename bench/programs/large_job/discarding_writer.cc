#include "bench/programs/large_job/discarding_writer.h"

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "rpc/protocol.h"
#include "server/options.h"
#include "server/writer/window.h"
#include "shard/geometry/checksum.h"
#include "store/shared_file_probe.h"
#include "tiepoint/v1/roster.grpc.pb.h"

namespace tiepoint::bench {
namespace {

int64_t WindowSize() { return ServerOptions().window_size; }

// Of `size` zeros, as in v1::Written.
uint64_t ChecksumOfZeros(int64_t size, int64_t bytes_after) {
  return JoinChecksums(DigestOfChecksum(0, size), 0, bytes_after);
}

}  // namespace

DiscardingWriter::DiscardingWriter(const Connection& coordinator, Storage& storage, int host)
    : connection_(coordinator.Separate()),
      storage_(storage),
      stream_(connection_.peer(), wake_, [&](grpc::ClientContext* context, auto* reactor) {
        connection_.Authorize(*context);
        v1::RosterService::Stub(connection_.channel()).async()->Enlist(context, reactor);
      }) {
  v1::EnlistRequest request;
  // No rank connects to it.
  request.mutable_hello()->set_address(absl::StrCat("host-", host, ".invalid:7461"));
  request.mutable_hello()->set_host(absl::StrCat("host-", host));
  request.mutable_hello()->set_window_size(WindowSize());
  request.mutable_hello()->set_protocol(kProtocol);
  stream_.Send(std::move(request));
}

void DiscardingWriter::Advance(double part) {
  while (std::optional<v1::EnlistResponse> order = stream_.Receive()) Take(*std::move(order));
  if (const std::optional<absl::Status> end = stream_.End()) QCHECK(false) << *end;
  if (std::chrono::steady_clock::now() - last_said_ > beat_) Tell({});
  if (!reporter_ || !plan_) return;
  const std::vector<WindowPlan>& windows = plan_->windows();
  for (; next_ < windows.size() && static_cast<double>(written_ + windows[next_].range.size()) <=
                                       part * static_cast<double>(bytes_);
       ++next_) {
    reporter_->Add(Write(windows[next_]));
    written_ += windows[next_].range.size();
  }
  reporter_->Tick([] { return std::vector<int>(); });
  if (next_ < windows.size()) return;
  reporter_->Flush();
  reporter_.reset();
  v1::EnlistRequest note;
  note.mutable_done();
  Tell(std::move(note));
}

void DiscardingWriter::Take(v1::EnlistResponse order) {
  v1::EnlistRequest note;
  if (order.has_challenge()) {
    QCHECK_OK(SharedFileProbe::WriteSecondHalf(storage_, order.challenge().shared_path()));
    note.mutable_proof();
    stream_.Send(std::move(note));
  } else if (order.has_enlisted()) {
    is_enlisted_ = true;
    beat_ = std::chrono::milliseconds(order.enlisted().beat_ms());
  } else if (order.has_share()) {
    if (order.share().plan_id() != share_.plan_id()) plan_.reset();
    attempt_ = order.attempt();
    share_ = std::move(*order.mutable_share());
    next_ = written_ = 0;
    reporter_.emplace([this](v1::EnlistRequest told) { Tell(std::move(told)); },
                      std::chrono::milliseconds(share_.report_interval_ms()));
    note.mutable_ready()->set_has_plan(plan_.has_value());
    Tell(std::move(note));
  } else if (order.has_plan()) {
    plan_text_ += order.plan().text();
    if (!order.plan().is_last()) return;
    absl::StatusOr<ShareWindows> plan =
        ShareWindows::Of(share_, std::exchange(plan_text_, {}), WindowSize());
    QCHECK_OK(plan);
    bytes_ = 0;
    for (const WindowPlan& window : plan->windows()) bytes_ += window.range.size();
    plan_ = *std::move(plan);
  }
}

void DiscardingWriter::Tell(v1::EnlistRequest note) {
  last_said_ = std::chrono::steady_clock::now();
  if (note.request_case() != v1::EnlistRequest::REQUEST_NOT_SET) note.set_attempt(attempt_);
  stream_.Send(std::move(note));
}

v1::Written DiscardingWriter::Write(const WindowPlan& window) {
  const ShareWindows& plan = plan_.value();  // NOLINT(bugprone-unchecked-optional-access)
  if (!window.header.empty()) {
    std::vector<std::byte> buffer(window.range.size());
    std::optional<v1::EnlistRequest::Garbled> garbled;
    absl::StatusOr<v1::Written> written = Window(plan, window, buffer, 0).Check(share_, garbled);
    QCHECK_OK(written);
    const auto open = storage_.Reopen(plan.FileOf(share_, window), WindowSize());
    QCHECK_OK(open);
    QCHECK_OK((*open)->WriteAt(window.range.begin, std::span(buffer).first(window.header.size())));
    QCHECK_OK((*open)->Finish());
    return *std::move(written);
  }
  v1::Written written;
  written.add_files(window.file);
  written.add_begins(window.range.begin);
  written.add_sizes(window.range.size());
  written.add_tensor_counts(window.end_tensor - window.first_tensor);
  for (int64_t at = window.range.begin; at < window.range.end;) {
    const int64_t block_end = std::min(((at / share_.block_size()) + 1) * share_.block_size(),
                                       plan.files()[window.file].size);
    const int64_t end = std::min(block_end, window.range.end);
    written.add_blocks(ChecksumOfZeros(end - at, block_end - end));
    at = end;
  }
  for (int tensor = window.first_tensor; tensor < window.end_tensor; ++tensor) {
    const ShareWindows::Segment segment = plan.SegmentOf(window, tensor);
    written.add_placements(segment.placement);
    written.add_tensors(
        ChecksumOfZeros(segment.in_tensor.size(), segment.tensor_bytes - segment.in_tensor.end));
  }
  return written;
}

}  // namespace tiepoint::bench
