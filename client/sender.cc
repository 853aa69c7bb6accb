#include "client/sender.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "rpc/shared_memory.h"
#include "shard/status_macros.h"
#include "tiepoint/v1/writer.grpc.pb.h"

namespace tiepoint {
namespace {

// Short enough that an ask never waits long behind it.
constexpr int64_t kWitnessStep = 4 << 20;
// Below this, copying is cheaper than having gRPC keep track of one more slice.
constexpr int64_t kSmallestLent = 16 << 10;

absl::Status BadAsk() {
  return absl::InternalError("the server asked for bytes that were not declared");
}

// Adds a slice to `digest` and to `payload`.
absl::Status Pack(const Fragment& fragment, ByteRange range, SparseDigest& digest,
                  absl::Cord& payload) {
  const ByteRange packed = fragment.in_tensor.Packed(range);
  if (const std::span<std::byte> bytes = fragment.view.Direct(packed); !bytes.empty()) {
    DigestPacked(fragment.in_tensor, packed.begin, bytes, digest);
    const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    if (packed.size() < kSmallestLent) {
      payload.Append(text);
    } else {
      // Lent without a copy. After a success the writer has received it all. After a failure the
      // stream is cancelled first, and what is left of it is read by the kernel alone.
      payload.Append(absl::MakeCordFromExternal(text, [] {}));
    }
    return absl::OkStatus();
  }
  std::string copy(packed.size(), '\0');
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(copy));
  TP_RETURN_IF_ERROR(fragment.view.Gather(packed.begin, bytes));
  DigestPacked(fragment.in_tensor, packed.begin, bytes, digest);
  payload.Append(std::move(copy));
  return absl::OkStatus();
}

}  // namespace

Sender::Sender(WriterLink& link, Doorbell& doorbell, std::span<const Fragment> fragments,
               v1::Assignment assignment)
    : link_(link), fragments_(fragments), assignment_(std::move(assignment)) {
  if (!assignment_.sends()) return;
  stream_ = std::make_unique<ClientStream<v1::TransferRequest, v1::TransferResponse>>(
      link.connection.peer(), doorbell, [&](grpc::ClientContext* context, auto* reactor) {
        link.connection.Authorize(*context);
        v1::WriterService::Stub(link.connection.channel()).async()->Transfer(context, reactor);
      });
  v1::TransferRequest request;
  request.mutable_attach()->set_attempt(assignment_.attempt());
  request.mutable_attach()->set_rank(link.rank);
  stream_->Send(std::move(request));
}

absl::StatusOr<Sender::Step> Sender::Advance() {
  if (stream_ != nullptr) {
    if (const std::optional<v1::TransferResponse> response = stream_->Receive()) {
      TP_RETURN_IF_ERROR(Handle(*response));
      return Step::kWorked;
    }
    if (const std::optional<absl::Status> end = stream_->End()) {
      TP_RETURN_IF_ERROR(*end);
      stream_.reset();
    }
  }
  if (report_.digests_size() < assignment_.witness_size()) {
    TP_RETURN_IF_ERROR(Witness());
    return Step::kWorked;
  }
  return stream_ == nullptr ? Step::kDone : Step::kIdle;
}

absl::Status Sender::Handle(const v1::TransferResponse& response) {
  if (response.has_ask()) {
    v1::TransferRequest request;
    TP_RETURN_IF_ERROR(Answer(response.ask(), *request.mutable_answer()));
    stream_->Send(std::move(request));
  } else if (response.has_pool() && response.pool().secret() != link_.pool_secret &&
             link_.connection.options().transport == Transport::kAuto) {
    link_.pool_secret = response.pool().secret();
    link_.pool = MapSharedMemory(response.pool().socket(), link_.pool_secret).value_or(Mapping());
  }
  return absl::OkStatus();
}

absl::Status Sender::Answer(const v1::Ask& ask, v1::Answer& answer) {
  const std::span<std::byte> pool = link_.pool.bytes();
  answer.set_window(ask.window());
  absl::Cord payload;
  for (const v1::Slice& slice : ask.slices()) {
    TP_ASSIGN_OR_RETURN(const Fragment* fragment, FragmentAt(slice.fragment()));
    const ByteRange range{slice.begin(), slice.end()};
    if (range.begin < 0 || range.empty() || range.end > fragment->tensor_bytes) return BadAsk();
    SparseDigest digest;
    if (pool.empty()) {
      TP_RETURN_IF_ERROR(Pack(*fragment, range, digest, payload));
    } else if (slice.pool_offset() < 0 || slice.pool_offset() > std::ssize(pool) - range.size()) {
      return BadAsk();
    } else {
      TP_RETURN_IF_ERROR(copier_.Export(*fragment, range, digest, &pool[slice.pool_offset()]));
    }
    answer.add_digests(digest.Finish(range.end));
  }
  answer.set_payload(payload);
  return absl::OkStatus();
}

absl::Status Sender::Witness() {
  TP_ASSIGN_OR_RETURN(const Fragment* fragment,
                      FragmentAt(assignment_.witness(report_.digests_size())));
  const Runs& runs = fragment->in_tensor;
  const int64_t end = std::min(digested_ + kWitnessStep, runs.bytes());
  const ByteRange range{runs.AddressOf(digested_), runs.AddressOf(end - 1) + 1};
  TP_RETURN_IF_ERROR(copier_.Export(*fragment, range, digest_, nullptr));
  digested_ = end;
  if (end == runs.bytes()) {
    report_.add_digests(digest_.Finish(fragment->tensor_bytes));
    digest_.Reset();
    digested_ = 0;
  }
  return absl::OkStatus();
}

absl::StatusOr<const Fragment*> Sender::FragmentAt(int number) const {
  if (number < 0 || number >= std::ssize(fragments_)) return BadAsk();
  return &fragments_[number];
}

}  // namespace tiepoint
