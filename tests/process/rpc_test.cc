// The daemon's RPCs, called as another program would, and by a client that misbehaves.

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <set>
#include <string>
#include <vector>

#include "base/status_proto.h"
#include "rpc/protocol.h"
#include "shard/geometry/checksum.h"
#include "shard/plan/declaration.h"
#include "shard/plan/outline.h"
#include "tests/support/process.h"
#include "tiepoint/client/checkpointer.h"
#include "tiepoint/v1/admin.grpc.pb.h"
#include "tiepoint/v1/coordinator.grpc.pb.h"
#include "tiepoint/v1/reader.grpc.pb.h"
#include "tiepoint/v1/writer.grpc.pb.h"

namespace tiepoint::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class RpcTest : public ::testing::Test {
 protected:
  // A rank that declares four bytes and, when asked for them, sends `payload` with their digest.
  absl::Status SaveSending(const std::string& payload) {
    const std::string bytes = "good";
    State state;
    state.model.Add("w", Tensor::Whole(DType::kU8, {4}, bytes.data()));
    grpc::ClientContext control_context;
    const auto control = v1::CoordinatorService::NewStub(channel_)->Attend(&control_context);
    v1::AttendRequest request;
    request.mutable_join()->set_run("run");
    request.mutable_join()->set_world_size(1);
    request.mutable_join()->set_protocol(kProtocol);
    request.set_call(1);
    control->Write(request);
    const auto [outline, own] = OutlinedLayout::Of(Must(Declaration::Of(state)).layout);
    request.mutable_upload()->set_boxes(own.SerializeAsString());
    control->Write(request);
    request.mutable_arrive()->set_timeout_ms(60'000);
    request.mutable_arrive()->mutable_save()->set_name("a");
    request.mutable_arrive()->mutable_save()->set_max_file_size(100);
    control->Write(request);
    v1::AttendResponse response;
    while (control->Read(&response) && !response.has_assignment()) {
      if (!response.wants_outline()) continue;
      request.mutable_upload()->set_outline(outline);
      request.mutable_upload()->set_ends_outline(true);
      control->Write(request);
    }

    grpc::ClientContext data_context;
    const auto data = v1::WriterService::NewStub(channel_)->Transfer(&data_context);
    v1::TransferRequest transfer;
    transfer.mutable_attach()->set_attempt(response.assignment().attempt());
    data->Write(transfer);
    for (v1::TransferResponse ask; data->Read(&ask);) {
      if (!ask.has_ask()) continue;
      transfer.mutable_answer()->add_digests(DigestOfChecksum(Checksum(bytes), 4));
      transfer.mutable_answer()->set_payload(payload);
      data->Write(transfer);
    }
    request.mutable_report()->set_attempt(response.assignment().attempt());
    control->Write(request);
    while (control->Read(&response) && !response.has_verdict()) {
    }
    return response.has_verdict() ? FromProto(response.verdict().status())
                                  : absl::UnknownError("no verdict");
  }

  // The answer to one message, for services whose schemas are not compiled in.
  std::string CallRaw(const std::string& method, const std::string& message) {
    grpc::GenericStub stub(channel_);
    grpc::ClientContext context;
    grpc::CompletionQueue queue;
    const grpc::Slice slice(message);
    const auto call = stub.PrepareUnaryCall(&context, method, grpc::ByteBuffer(&slice, 1), &queue);
    call->StartCall();
    grpc::ByteBuffer answer;
    grpc::Status status;
    call->Finish(&answer, &status, &status);
    void* tag = nullptr;
    bool ok = false;
    queue.Next(&tag, &ok);
    grpc::Slice flat;
    EXPECT_TRUE(status.ok() && answer.DumpToSingleSlice(&flat).ok()) << status.error_message();
    return {flat.begin(), flat.end()};
  }

  const TempFolder root_;
  const Daemon daemon_{root_.path()};
  const std::shared_ptr<grpc::Channel> channel_ = [this] {
    grpc::ChannelArguments direct;
    direct.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    return grpc::CreateCustomChannel(daemon_.address(), grpc::InsecureChannelCredentials(), direct);
  }();
  v1::AdminService::Stub admin_{channel_};
};

TEST_F(RpcTest, BytesThatChangeOnTheWayAreNotCommitted) {
  EXPECT_THAT(SaveSending("goof"),
              Fails(absl::StatusCode::kDataLoss, "tensor 'w' from rank 0", "checksum"));
  EXPECT_THAT(SaveSending("too long"), Fails(absl::StatusCode::kInvalidArgument, "rank 0"));
  // An empty payload claims that the bytes are in shared memory.
  EXPECT_THAT(SaveSending(""), Fails(absl::StatusCode::kDataLoss, "checksum"));
  EXPECT_THAT(NamesIn(root_ / "run"), ElementsAre(".tiepoint"));
  EXPECT_OK(SaveSending("good"));
}

TEST_F(RpcTest, PagesNeitherSkipNorRepeatWhenCheckpointsComeAndGo) {
  const auto checkpointer = Must(Checkpointer::Join(daemon_.Url("/run")));
  for (const char* name : {"e", "d", "c", "b"}) ASSERT_OK(checkpointer->Save(name, {}));
  v1::ListCheckpointsRequest request;
  request.set_run("run");
  request.set_page_size(2);
  std::vector<std::string> names;
  do {
    grpc::ClientContext context;
    v1::ListCheckpointsResponse page;
    ASSERT_TRUE(admin_.ListCheckpoints(&context, request, &page).ok());
    EXPECT_LE(page.checkpoints_size(), 2);
    for (const v1::Checkpoint& checkpoint : page.checkpoints()) names.push_back(checkpoint.name());
    if (request.page_token().empty()) {
      ASSERT_OK(checkpointer->run().Delete("d"));
      ASSERT_OK(checkpointer->Save("a", {}));
    }
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  EXPECT_THAT(names, ElementsAre("e", "d", "c", "b", "a"));
}

TEST_F(RpcTest, DescribePagesThroughTheTensors) {
  State state;
  for (int i = 0; i < 2500; ++i) state.model.Add(std::to_string(i), {DType::kF16, {0, i}});
  ASSERT_OK(Must(Checkpointer::Join(daemon_.Url("/run")))->Save("a", state));
  v1::DescribeCheckpointRequest request;
  request.set_run("run");
  request.set_name("latest");
  std::vector<int> sizes;
  std::set<std::string> names;
  do {
    grpc::ClientContext context;
    v1::DescribeCheckpointResponse page;
    ASSERT_TRUE(admin_.DescribeCheckpoint(&context, request, &page).ok());
    EXPECT_EQ(page.has_checkpoint(), sizes.empty());
    sizes.push_back(page.tensors_size());
    for (const auto& tensor : page.tensors()) names.insert(tensor.name());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  EXPECT_THAT(sizes, ElementsAre(1000, 1000, 500));
  EXPECT_EQ(names.size(), 2500);
}

TEST_F(RpcTest, TheReaderServesOnlyTheFilesOfCheckpoints) {
  ASSERT_OK(SaveSending("good"));
  WriteBytes(root_ / "run/notes/secret", "x");
  const auto read = [&](const char* run, const char* name, const char* path) {
    v1::ReadFileRequest request;
    request.set_run(run);
    request.set_name(name);
    request.set_path(path);
    grpc::ClientContext context;
    v1::ReadFileResponse response;
    return v1::ReaderService::Stub(channel_).ReadFile(&context, request, &response).error_code();
  };
  EXPECT_EQ(read("run", "a", "model.safetensors"), grpc::OK);
  EXPECT_EQ(read("run", "notes", "secret"), grpc::NOT_FOUND);
  EXPECT_EQ(read("run", "a", "../notes/secret"), grpc::INVALID_ARGUMENT);
  EXPECT_EQ(read("run", "..", "x"), grpc::INVALID_ARGUMENT);
  EXPECT_EQ(read("..", "a", "x"), grpc::INVALID_ARGUMENT);
  EXPECT_EQ(read("", "run", "a/tiepoint.json"), grpc::INVALID_ARGUMENT);
}

TEST_F(RpcTest, HealthAndReflectionAnswer) {
  // status = SERVING
  EXPECT_EQ(CallRaw("/grpc.health.v1.Health/Check", ""), "\x08\x01");
  // list_services = "*"
  EXPECT_THAT(CallRaw("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", "\x3a\x01*"),
              HasSubstr("tiepoint.v1.AdminService"));
}

}  // namespace
}  // namespace tiepoint::testing
