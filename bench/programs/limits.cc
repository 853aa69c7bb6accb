// The physical limits that the benchmark sets our times beside. Prints seconds.
//
//   limits write|read|copy|memcpy|grpc|s3 --bytes N --threads N [--path FILE] [--from FILE]

#include <grpcpp/grpcpp.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iostream>
#include <string>
#include <string_view>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/cord.h"
#include "absl/time/clock.h"
#include "base/parallel.h"
#include "base/posix.h"
#include "base/status_macros.h"
#include "bench/programs/disk_limit.h"
#include "rpc/connection.h"
#include "rpc/status.h"
#include "store/open_storage.h"
#include "store/s3/bucket.h"
#include "store/s3/object_storage.h"
#include "tiepoint/v1/writer.grpc.pb.h"

ABSL_FLAG(std::string, path, "", "The file to write or read, or s3://BUCKET/PREFIX");
ABSL_FLAG(std::string, from, "", "The file to copy");
ABSL_FLAG(int64_t, bytes, 1 << 30, "How much to move");
ABSL_FLAG(int, threads, 2, "Threads, or gRPC streams");

namespace tiepoint::bench {
namespace {

absl::StatusOr<Mapping> Touched(int64_t bytes) {
  TP_ASSIGN_OR_RETURN(Mapping memory, Mapping::Create(bytes));
  std::ranges::fill(memory.bytes(), std::byte{1});
  return memory;
}

absl::StatusOr<absl::Duration> TimeMemcpy(int64_t bytes, int threads) {
  TP_ASSIGN_OR_RETURN(const Mapping from, Touched(bytes));
  TP_ASSIGN_OR_RETURN(const Mapping to, Touched(bytes));
  const int64_t share = bytes / threads;
  const absl::Time start = absl::Now();
  TP_RETURN_IF_ERROR(ParallelFor(threads, threads, [&](size_t i, int) {
    std::memcpy(&to.bytes()[i * share], &from.bytes()[i * share], share);
    return absl::OkStatus();
  }));
  return absl::Now() - start;
}

// One multipart upload from memory, through the AWS SDK, in parts of the size that its tools use.
absl::StatusOr<absl::Duration> TimeUpload(std::string_view location, int64_t bytes, int threads) {
  constexpr int64_t kPart = 8 << 20;
  TP_ASSIGN_OR_RETURN(const auto storage, OpenStorage(location));
  if (storage->traits().is_file_system) return absl::InvalidArgumentError("that is no bucket");
  Bucket& bucket = BucketOf(*storage);
  TP_ASSIGN_OR_RETURN(const Mapping memory, Touched(bytes));
  std::vector<std::string> receipts((bytes + kPart - 1) / kPart);
  const absl::Time start = absl::Now();
  TP_ASSIGN_OR_RETURN(const std::string upload, bucket.StartUpload("object"));
  TP_RETURN_IF_ERROR(ParallelFor(receipts.size(), threads, [&](size_t i, int) -> absl::Status {
    const auto rest = memory.bytes().subspan(i * kPart);
    TP_ASSIGN_OR_RETURN(receipts[i],
                        bucket.UploadPart("object", upload, static_cast<int>(i) + 1,
                                          rest.first(std::min(std::ssize(rest), kPart))));
    return absl::OkStatus();
  }));
  TP_RETURN_IF_ERROR(bucket.CompleteUpload("object", upload, receipts));
  const absl::Duration time = absl::Now() - start;
  TP_RETURN_IF_ERROR(bucket.Delete("object"));
  return time;
}

class Sink final : public v1::WriterService::Service {
  grpc::Status Transfer(
      grpc::ServerContext* /*context*/,
      grpc::ServerReaderWriter<v1::TransferResponse, v1::TransferRequest>* stream) override {
    for (v1::TransferRequest request; stream->Read(&request);) {
    }
    return grpc::Status::OK;
  }
};

[[noreturn]] void RunSink(int port_pipe) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  Sink sink;
  int port = 0;
  const auto server = grpc::ServerBuilder()
                          .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                          .SetMaxReceiveMessageSize(kMaxMessageBytes)
                          .RegisterService(&sink)
                          .BuildAndStart();
  if (server != nullptr && write(port_pipe, &port, sizeof(port)) > 0) server->Wait();
  _exit(1);
}

absl::Status SendAll(const Connection& connection, std::string_view bytes) {
  constexpr size_t kChunk = 4 << 20;
  grpc::ClientContext context;
  const auto stream = v1::WriterService::Stub(connection.channel()).Transfer(&context);
  v1::TransferRequest request;
  for (size_t at = 0; at < bytes.size(); at += kChunk) {
    request.mutable_answer()->set_payload(
        absl::MakeCordFromExternal(bytes.substr(at, kChunk), [] {}));
    stream->Write(request);
  }
  stream->WritesDone();
  return FromGrpc(stream->Finish(), connection.peer());
}

// Streams without a copy to another process, which drops what it gets: no checksum and no disk.
absl::StatusOr<absl::Duration> TimeGrpc(int64_t bytes, int streams) {
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) return absl::InternalError("no pipe");
  if (fork() == 0) RunSink(ends[1]);
  close(ends[1]);
  Address address{"127.0.0.1"};
  if (read(ends[0], &address.port, sizeof(address.port)) <= 0)
    return absl::InternalError("no sink");
  TP_ASSIGN_OR_RETURN(const Connection first, Connection::To(address, "the sink", ""));
  std::vector<Connection> connections(streams);
  for (Connection& connection : connections) connection = first.Separate();
  TP_ASSIGN_OR_RETURN(const Mapping memory, Touched(bytes));
  const std::string_view all(reinterpret_cast<const char*>(memory.bytes().data()), bytes);
  const auto send = [&](int64_t share) {
    return ParallelFor(streams, streams, [&](size_t i, int) {
      return SendAll(connections[i], all.substr(i * share, share));
    });
  };
  // Until the connections' flow control has opened up.
  TP_RETURN_IF_ERROR(send(bytes / streams / 8));
  const absl::Time start = absl::Now();
  TP_RETURN_IF_ERROR(send(bytes / streams));
  return absl::Now() - start;
}

absl::StatusOr<absl::Duration> Measure(std::string_view what) {
  const int64_t bytes = absl::GetFlag(FLAGS_bytes);
  const int threads = absl::GetFlag(FLAGS_threads);
  if (what == "write") return TimeDirectWrite(absl::GetFlag(FLAGS_path), bytes, threads);
  if (what == "read") return TimeDirectRead(absl::GetFlag(FLAGS_path), bytes, threads);
  if (what == "copy")
    return TimeDirectCopy(absl::GetFlag(FLAGS_from), absl::GetFlag(FLAGS_path), bytes, threads);
  if (what == "memcpy") return TimeMemcpy(bytes, threads);
  if (what == "grpc") return TimeGrpc(bytes, threads);
  if (what == "s3") return TimeUpload(absl::GetFlag(FLAGS_path), bytes, threads);
  return absl::InvalidArgumentError("say write, read, copy, memcpy, grpc or s3");
}

}  // namespace
}  // namespace tiepoint::bench

int main(int argc, char** argv) {
  const std::vector<char*> words = absl::ParseCommandLine(argc, argv);
  const absl::StatusOr<absl::Duration> time =
      tiepoint::bench::Measure(words.size() == 2 ? words[1] : "");
  if (!time.ok()) {
    std::cerr << time.status() << '\n';
    return 1;
  }
  std::cout << absl::ToDoubleSeconds(*time) << '\n';
}
