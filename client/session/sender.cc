#include "client/session/sender.h"

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "rpc/process_setup.h"
#include "rpc/shared_memory.h"
#include "rpc/status.h"
#include "shard/geometry/read_ahead.h"
#include "tiepoint/v1/writer.grpc.pb.h"

namespace tiepoint {
namespace {

// The bytes digested in one step: few enough that a writer's ask never waits long.
constexpr int64_t kDigestStep = 4 << 20;
// Below this, copying is cheaper than having gRPC keep track of one more slice.
constexpr int64_t kSmallestLent = 16 << 10;

absl::Status BadAsk() {
  return absl::InternalError("the server asked for bytes that were not declared");
}

// Adds a slice to `digest` and to `payload`, and shows it to `nans`.
absl::Status Pack(const Fragment& fragment, ByteRange range, SliceCopier& copier,
                  SparseDigest& digest, NanFinder& nans, absl::Cord& payload) {
  const ByteRange packed = fragment.in_tensor.Packed(range);
  if (const std::span<std::byte> bytes = fragment.view.Direct(packed); !bytes.empty()) {
    DigestPacked(fragment.in_tensor, packed.begin, bytes, digest);
    nans.Look(fragment, bytes);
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
  TP_RETURN_IF_ERROR(copier.ExportPacked(fragment, range, digest,
                                         std::as_writable_bytes(std::span(copy)).data(), nans));
  payload.Append(std::move(copy));
  return absl::OkStatus();
}

}  // namespace

Sender::Sender(WriterLinks& links, WakeSignal& wake, std::span<const Fragment> fragments,
               v1::Assignment assignment, absl::Duration timeout)
    : links_(links),
      wake_(wake),
      fragments_(fragments),
      assignment_(std::move(assignment)),
      // Long enough for the coordinator to give a dead writer up, and short of its deadline.
      longest_unanswered_(std::min(
          absl::Milliseconds(assignment_.writer_grace_ms()) + absl::Seconds(5), timeout * 0.8)) {
  report_.set_attempt(assignment_.attempt());
  if (!assignment_.is_survey()) linked_ = Link();
}

absl::Status Sender::Link() {
  TP_RETURN_IF_ERROR(AllowConnectionsFrom(assignment_.writers_size()));
  std::map<std::string, WriterLinks::Link> earlier = std::exchange(links_.by_address, {});
  for (const std::string& text : assignment_.writers()) {
    if (!links_.by_address.insert(earlier.extract(text)).inserted) {
      const Connection& coordinator = links_.coordinator;
      Connection& connection = links_.by_address[text].connection;
      if (text.empty()) {
        connection = coordinator.Separate();
      } else {
        TP_ASSIGN_OR_RETURN(
            Address address,
            Address::Parse(text.starts_with(':') ? coordinator.address().host + text : text));
        connection = coordinator.Beside(std::move(address), "the writer");
      }
    }
    Attach(attachments_.emplace_back(&links_.by_address[text], text.empty()));
  }
  return absl::OkStatus();
}

void Sender::Attach(Attachment& attachment) {
  const Connection& connection = attachment.link->connection;
  attachment.opened = Clock::now();
  if (!attachment.unanswered_since) attachment.unanswered_since = attachment.opened;
  attachment.stream = std::make_unique<ClientStream<v1::TransferRequest, v1::TransferResponse>>(
      connection.peer(), wake_, [&](grpc::ClientContext* context, auto* reactor) {
        connection.Authorize(*context);
        v1::WriterService::Stub(connection.channel()).async()->Transfer(context, reactor);
      });
  v1::TransferRequest request;
  request.mutable_attach()->set_attempt(assignment_.attempt());
  request.mutable_attach()->set_rank(links_.rank);
  request.mutable_attach()->set_reads_ahead(std::ranges::any_of(
      fragments_, [](const Fragment& fragment) { return ReadAhead::Serves(fragment.view); }));
  attachment.stream->Send(std::move(request));
}

absl::StatusOr<Sender::Step> Sender::Advance() {
  TP_RETURN_IF_ERROR(linked_);
  const size_t answered = answered_.size();
  for (size_t left = attachments_.size(); left > 0; --left) {
    Attachment attachment = std::move(attachments_.front());
    attachments_.pop_front();
    TP_ASSIGN_OR_RETURN(const bool worked, Serve(attachment));
    if (!attachment.done) attachments_.push_back(std::move(attachment));
    if (worked) return answered_.size() > answered ? Step::kWorked : Step::kRepeated;
  }
  if (report_.digests_size() < assignment_.witness_size()) {
    TP_RETURN_IF_ERROR(DigestCopies());
    return Step::kWorked;
  }
  return attachments_.empty() ? Step::kDone : Step::kIdle;
}

absl::StatusOr<bool> Sender::Serve(Attachment& attachment) {
  bool heard = false;
  while (std::optional<v1::TransferResponse> response = attachment.stream->Receive()) {
    heard = true;
    attachment.unanswered_since.reset();
    TP_RETURN_IF_ERROR(Handle(attachment, *std::move(response)));
  }
  if (!attachment.asks.empty()) {
    TP_RETURN_IF_ERROR(AnswerNext(attachment));
    return true;
  }
  if (heard) return true;
  if (const std::optional<absl::Status> end = attachment.stream->End()) {
    attachment.done = end->ok();
    if (attachment.done) return false;
    if (!IsConnectionLost(*end)) return *end;
    attachment.lost = *end;
    if (Clock::now() - attachment.opened > std::chrono::milliseconds(100)) Attach(attachment);
  }
  if (attachment.beside_coordinator || !attachment.unanswered_since ||
      absl::FromChrono(Clock::now() - *attachment.unanswered_since) < longest_unanswered_) {
    return false;
  }
  TP_RETURN_IF_ERROR(attachment.lost);
  return absl::UnavailableError(
      absl::StrCat("cannot reach ", attachment.link->connection.peer(), ": no answer"));
}

absl::Status Sender::Handle(Attachment& attachment, v1::TransferResponse response) {
  WriterLinks::Link& link = *attachment.link;
  if (response.has_ask()) {
    const v1::Ask& ask = response.ask();
    const int slices = ask.fragments_size();
    if (ask.begins_size() != slices || ask.ends_size() != slices ||
        ask.pool_offsets_size() != slices)
      return BadAsk();
    for (int i = 0; i < slices; ++i) {
      TP_ASSIGN_OR_RETURN(const Fragment* fragment, FragmentAt(ask.fragments(i)));
      const ByteRange range{ask.begins(i), ask.ends(i)};
      if (range.begin < 0 || range.empty() || range.end > fragment->tensor_bytes) return BadAsk();
      copier_.Expect(*fragment, range);
    }
    attachment.asks.push_back(std::move(*response.mutable_ask()));
  } else if (response.has_pool() && response.pool().secret() != link.pool_secret &&
             links_.transport == Transport::kAuto) {
    link.pool_secret = response.pool().secret();
    link.pool = MapSharedMemory(response.pool().socket(), link.pool_secret).value_or(Mapping());
  }
  return absl::OkStatus();
}

absl::Status Sender::AnswerNext(Attachment& attachment) {
  const v1::Ask& ask = attachment.asks.front();
  v1::TransferRequest request;
  TP_RETURN_IF_ERROR(Answer(ask, attachment.link->pool.bytes(), *request.mutable_answer()));
  attachment.stream->Send(std::move(request));
  answered_.insert(ask.window());
  attachment.asks.pop_front();
  return absl::OkStatus();
}

absl::Status Sender::Answer(const v1::Ask& ask, std::span<std::byte> pool, v1::Answer& answer) {
  answer.set_window(ask.window());
  absl::Cord payload;
  for (int i = 0; i < ask.fragments_size(); ++i) {
    TP_ASSIGN_OR_RETURN(const Fragment* fragment, FragmentAt(ask.fragments(i)));
    const ByteRange range{ask.begins(i), ask.ends(i)};
    const int64_t pool_offset = ask.pool_offsets(i);
    SparseDigest digest;
    if (pool.empty()) {
      TP_RETURN_IF_ERROR(Pack(*fragment, range, copier_, digest, nans_, payload));
    } else if (pool_offset < 0 || pool_offset > std::ssize(pool) - range.size()) {
      return BadAsk();
    } else {
      TP_RETURN_IF_ERROR(copier_.Export(*fragment, range, digest, &pool[pool_offset], &nans_));
    }
    answer.add_digests(digest.Finish(range.end));
  }
  answer.set_payload(payload);
  return absl::OkStatus();
}

absl::Status Sender::DigestCopies() {
  TP_ASSIGN_OR_RETURN(const Fragment* fragment,
                      FragmentAt(assignment_.witness(report_.digests_size())));
  const Runs& runs = fragment->in_tensor;
  const int64_t end = std::min(digested_ + kDigestStep, runs.bytes());
  const ByteRange range{runs.AddressOf(digested_), runs.AddressOf(end - 1) + 1};
  if (const int64_t next_end = std::min(end + kDigestStep, runs.bytes()); next_end > end) {
    copier_.Expect(*fragment, {runs.AddressOf(end), runs.AddressOf(next_end - 1) + 1});
  }
  TP_RETURN_IF_ERROR(copier_.Export(*fragment, range, digest_, nullptr));
  digested_ = end;
  if (end == runs.bytes()) {
    report_.add_digests(digest_.Finish(fragment->tensor_bytes));
    digest_.Reset();
    digested_ = 0;
  }
  return absl::OkStatus();
}

absl::StatusOr<const Fragment*> Sender::FragmentAt(int number) {
  if (std::max(number, ~number) >= std::ssize(fragments_)) return BadAsk();
  if (number >= 0) return &fragments_[number];
  const auto [entry, is_new] = alone_.try_emplace(number);
  if (is_new) entry->second = fragments_[~number].Alone();
  return &entry->second;
}

}  // namespace tiepoint
