// Who may do what to a real daemon, and what it does with hostile input.

#include <sys/resource.h>

#include <cstdlib>
#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_proto.h"
#include "gmock/gmock.h"
#include "google/protobuf/descriptor.h"
#include "grpcpp/generic/generic_stub.h"
#include "gtest/gtest.h"
#include "rpc/connection.h"
#include "rpc/protocol.h"
#include "shard/geometry/checksum.h"
#include "shard/limits.h"
#include "tests/support/process.h"
#include "tiepoint/client/checkpointer.h"
#include "tiepoint/v1/admin.pb.h"
#include "tiepoint/v1/coordinator.grpc.pb.h"
#include "tiepoint/v1/layout.pb.h"
#include "tiepoint/v1/reader.pb.h"
#include "tiepoint/v1/roster.pb.h"
#include "tiepoint/v1/writer.pb.h"

namespace tiepoint::testing {
namespace {

namespace fs = std::filesystem;
using Code = absl::StatusCode;
using ::testing::AnyOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

Connection ConnectTo(const Daemon& daemon, const std::string& token = "") {
  return Must(Connection::To(Must(Address::Parse(daemon.address())), "it", token));
}

// Sends one empty message.
grpc::StatusCode Call(const Connection& connection, const std::string& method) {
  grpc::GenericStub stub(connection.channel());
  grpc::ClientContext context;
  connection.Prepare(context, absl::Seconds(30));
  grpc::CompletionQueue queue;
  const grpc::Slice empty;
  const auto call = stub.PrepareUnaryCall(&context, method, grpc::ByteBuffer(&empty, 1), &queue);
  call->StartCall();
  grpc::ByteBuffer answer;
  grpc::Status status;
  call->Finish(&answer, &status, &status);
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);
  return status.error_code();
}

class TokenTest : public ::testing::Test {
 protected:
  std::string FileWith(const std::string& token) {
    WriteBytes(secrets_ / std::to_string(token.size()), token + "\n");
    return secrets_ / std::to_string(token.size());
  }

  const TempFolder secrets_;
  const TempFolder root_;
  const Daemon daemon_{root_.path(),
                       {"--token-file", FileWith("write-secret"), "--read-only-token-file",
                        FileWith("read-secret")}};
};

TEST_F(TokenTest, EveryRpcRefusesAMissingOrWrongTokenAndEveryChangeAReadOnlyOne) {
  const std::set<std::string> reading = {
      "Attend",           "DescribeCheckpoint", "Hold",      "ListCheckpoints",
      "ListRuns",         "ListSaves",          "ReadFile",  "Reduce",
      "VerifyCheckpoint", "CheckSaveName",      "ListFiles", "Watch",
      "SummariseRuns"};
  int methods = 0;
  for (const google::protobuf::Descriptor* message :
       {v1::ListRunsRequest::descriptor(), v1::Join::descriptor(),
        v1::ReadFileRequest::descriptor(), v1::Share::descriptor(), v1::Ask::descriptor()}) {
    ASSERT_EQ(message->file()->service_count(), 1);
    const google::protobuf::ServiceDescriptor& service = *message->file()->service(0);
    for (int i = 0; i < service.method_count(); ++i, ++methods) {
      const std::string name(service.method(i)->name());
      const std::string method = absl::StrCat("/", service.full_name(), "/", name);
      SCOPED_TRACE(method);
      for (const char* token : {"", "wrong", "write-secre", "write-secretx"}) {
        EXPECT_EQ(Call(ConnectTo(daemon_, token), method), grpc::UNAUTHENTICATED);
      }
      const auto admitted = Not(AnyOf(grpc::UNAUTHENTICATED, grpc::PERMISSION_DENIED));
      EXPECT_THAT(Call(ConnectTo(daemon_, "write-secret"), method), admitted);
      const grpc::StatusCode as_reader = Call(ConnectTo(daemon_, "read-secret"), method);
      EXPECT_THAT(as_reader, reading.contains(name) ? ::testing::Matcher<grpc::StatusCode>(admitted)
                                                    : grpc::PERMISSION_DENIED);
    }
  }
  EXPECT_EQ(methods, 23);
}

TEST_F(TokenTest, AReadOnlyJobLoadsAndCannotSaveOrGetIntoAnother) {
  const auto join = [&](const char* token, int rank, int world_size) {
    return Must(Checkpointer::Join(
        daemon_.Url("/run"),
        {.rank = rank, .world_size = world_size, .job_id = "j", .connect = {.token = token}}));
  };
  const auto first = join("write-secret", 0, 2);
  const auto reader = join("read-secret", 0, 1);
  const auto second = join("write-secret", 1, 2);
  const PendingSave pending = Must(first->SaveAsync("a", {}));
  ASSERT_OK(second->Save("a", {}));
  ASSERT_OK(pending.Wait());

  EXPECT_THAT(reader->Save("b", {}), Fails(Code::kPermissionDenied, "read-only"));
  EXPECT_OK(reader->Load("latest", {}));
  EXPECT_THAT(NamesIn(root_ / "run"), ElementsAre(".tiepoint", "a"));
  EXPECT_THAT(
      daemon_.out() + daemon_.err() + ReadBytes(absl::StrCat("/proc/", daemon_.pid(), "/cmdline")),
      Not(HasSubstr("-secret")));
}

class TlsTest : public ::testing::Test {
 protected:
  TlsTest() {
    for (const std::string name : {"server", "client", "stranger"}) {
      Process openssl({"openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt",
                       "ec_paramgen_curve:P-256", "-noenc", "-subj", "/CN=" + name, "-addext",
                       "subjectAltName=IP:127.0.0.1", "-keyout", Key(name), "-out", Cert(name)});
      EXPECT_EQ(openssl.Wait(), 0) << openssl.err();
    }
  }
  std::string Key(const std::string& name) const { return files_ / (name + ".key"); }
  std::string Cert(const std::string& name) const { return files_ / (name + ".crt"); }

  // Of a rank that trusts `authority`, and shows the certificate of `identity` if there is one.
  std::string Save(const std::string& url, const std::string& authority,
                   const std::string& identity = "") {
    std::vector<std::string> environment = {"TIEPOINT_TLS_CA=" + Cert(authority)};
    if (!identity.empty()) {
      environment.push_back("TIEPOINT_TLS_CERT=" + Cert(identity));
      environment.push_back("TIEPOINT_TLS_KEY=" + Key(identity));
    }
    Process rank({"tests/process/rank", "--grpc", "--target=" + url + "/run",
                  absl::StrCat("--name=", ++saves_)},
                 environment);
    rank.Wait();
    return rank.out();
  }

  const TempFolder files_;
  const TempFolder root_;
  const std::vector<std::string> tls_ = {"--tls-cert", Cert("server"), "--tls-key", Key("server")};
  int saves_ = 0;
};

TEST_F(TlsTest, AClientChecksTheServer) {
  const Daemon daemon(root_.path(), tls_);
  EXPECT_EQ(Save("grpcs://" + daemon.address(), "server"), "OK\n");
  EXPECT_THAT(Save("grpcs://" + daemon.address(), "stranger"),
              HasSubstr("certificate verify failed"));
  Process list({"cli/tiepoint", "ls", "grpcs://" + daemon.address()},
               {"TIEPOINT_TLS_CA=" + Cert("server")});
  EXPECT_EQ(list.Wait(), 0) << list.err();
  EXPECT_THAT(list.out(), HasSubstr("total of 1 run"));
  EXPECT_THAT(Save(daemon.Url(), "server"), HasSubstr("cannot reach the daemon"));
  EXPECT_THAT(Save("grpcs://" + daemon.address(), "absent"), HasSubstr("TIEPOINT_TLS_CA"));
}

TEST_F(TlsTest, TlsAloneDoesNotOpenAnAddress) {
  // No host has this address, so a daemon that failed to refuse it could not listen either.
  std::vector<std::string> words = {"server/tiepointd", "--root", root_ / "new",
                                    "--listen=192.0.2.1:0"};
  words.insert(words.end(), tls_.begin(), tls_.end());
  Process daemon(words);
  EXPECT_EQ(daemon.Wait(), 2);
  for (const char* way_out : {"TIEPOINT_TOKEN", "--tls-client-ca", "--insecure"})
    EXPECT_THAT(daemon.err(), HasSubstr(way_out));
  EXPECT_THAT(NamesIn(root_.path()), IsEmpty());
}

TEST_F(TlsTest, TheServerChecksClientsAndWritersToo) {
  std::vector<std::string> mutual = tls_;
  mutual.insert(mutual.end(), {"--tls-client-ca", Cert("client"), "--coordinate-only"});
  const Daemon daemon(root_.path(), mutual);
  mutual.back() = "--writer-of=" + daemon.address();
  const Daemon writer(root_.path(), mutual,
                      {"TIEPOINT_TLS_CA=" + Cert("server"), "TIEPOINT_TLS_CERT=" + Cert("client"),
                       "TIEPOINT_TLS_KEY=" + Key("client")});
  const std::string url = "grpcs://" + daemon.address();
  EXPECT_EQ(Save(url, "server", "client"), "OK\n");
  for (const char* identity : {"", "stranger"})
    EXPECT_THAT(Save(url, "server", identity), HasSubstr("cannot reach the daemon"));
  EXPECT_THAT(NamesIn(root_ / "run"), ElementsAre(".tiepoint", "1"));
}

TEST(ConfinementTest, NoSymbolicLinkLeadsOutOfTheRoot) {
  const TempFolder outside;
  const TempFolder root;
  const Daemon daemon(root.path());
  const auto save = [](const std::string& target, const char* name) {
    State state;
    state.files["notes.txt"] = "secret";
    return Must(Checkpointer::Join(target))->Save(name, state, {.overwrite = true}).status();
  };
  const auto client = [&](const char* run) {
    return Must(RunClient::Connect(daemon.Url(run), {.transport = Transport::kGrpc}));
  };
  ASSERT_OK(save(outside.path(), "a"));
  ASSERT_OK(save(daemon.Url("/run"), "own"));
  const auto before = FilesIn(outside.path());
  const auto refused = Fails(ErrorKind::kStorage, "symbolic link");

  fs::create_directory_symlink(outside.path(), root / "linked");
  EXPECT_THAT(save(daemon.Url("/linked"), "b"), refused);
  EXPECT_THAT(client("/linked").List(), refused);
  EXPECT_THAT(client("/linked").Delete("a"), Fails(Code::kNotFound));

  fs::create_directory_symlink(outside / "a", root / "run/a");
  EXPECT_THAT(client("/run").Open("a"), Fails(Code::kNotFound));
  EXPECT_THAT(save(daemon.Url("/run"), "a"), Fails(Code::kAlreadyExists));

  fs::remove(root / "run/own/notes.txt");
  fs::create_symlink(outside / "a/notes.txt", root / "run/own/notes.txt");
  EXPECT_THAT(Must(client("/run").Open("own")).ReadFile("notes.txt"), refused);

  fs::remove_all(root / "run/.tiepoint/staging");
  fs::create_directory_symlink(outside.path(), root / "run/.tiepoint/staging");
  EXPECT_THAT(save(daemon.Url("/run"), "b"), refused);
  EXPECT_OK(client("/run").Delete("own"));
  EXPECT_TRUE(FilesIn(outside.path()) == before);
}

// Declares `layout` and `values`, repeated, as no client of ours would.
absl::Status Declare(const Daemon& daemon, const std::string& layout, const std::string& values,
                     int repeats = 1) {
  const Connection connection = ConnectTo(daemon);
  grpc::ClientContext context;
  connection.Prepare(context, absl::Seconds(60));
  const auto stream = v1::CoordinatorService::NewStub(connection.channel())->Attend(&context);
  v1::AttendRequest request;
  request.mutable_join()->set_run("run");
  request.mutable_join()->set_world_size(1);
  request.mutable_join()->set_protocol(kProtocol);
  stream->Write(request);
  request.set_call(1);
  const auto repeat = [&] {
    for (int i = 0; i < repeats && stream->Write(request); ++i) {
    }
  };
  v1::OwnBoxes own;
  for (int i = 0; i < std::min(repeats, 1000); ++i)
    own.set_outline(Checksum(std::as_bytes(std::span(layout)), own.outline()));
  request.mutable_upload()->set_boxes(own.SerializeAsString());
  stream->Write(request);
  request.mutable_upload()->Clear();
  request.mutable_upload()->set_values(values);
  if (!values.empty()) repeat();
  request.mutable_arrive()->set_timeout_ms(60'000);
  request.mutable_arrive()->mutable_save()->set_name("a");
  request.mutable_arrive()->mutable_save()->set_max_file_size(100);
  stream->Write(request);
  for (v1::AttendResponse response; stream->Read(&response);) {
    if (response.has_verdict()) return FromProto(response.verdict().status());
    if (!response.wants_outline()) continue;
    request.mutable_upload()->set_outline(layout);
    repeat();
    request.mutable_upload()->Clear();
    request.mutable_upload()->set_ends_outline(true);
    stream->Write(request);
  }
  const grpc::Status end = stream->Finish();
  return {static_cast<Code>(end.error_code()), end.error_message()};
}

TEST(OversizeTest, HostileDeclarationsAreRefusedUnderCapsOnMemoryAndProcessorTime) {
  const TempFolder root;
  const Daemon daemon(root.path());
  const rlimit seconds{20, 20};
  ASSERT_EQ(prlimit(daemon.pid(), RLIMIT_CPU, &seconds, nullptr), 0);
  const auto repeated = [](const std::string& bytes) {
    std::string all;
    while (all.size() < (1 << 20)) all += bytes;
    return all;
  };
  const auto too_much = [](const char* phrase) { return Fails(Code::kResourceExhausted, phrase); };

  EXPECT_THAT(Declare(daemon, repeated("x"), "", 100'000), too_much("longer than the limit"));
  // Fifty million empty parts, and as many empty values. Parsed, they would take gigabytes.
  EXPECT_THAT(Declare(daemon, repeated({"\x0a\x00", 2}), "", 100), too_much("2097152"));
  EXPECT_THAT(Declare(daemon, "", repeated({"\x2a\x00", 2}), 100), too_much("2097152"));
  // A scalar's pieces take no bytes to declare.
  v1::Layout layout;
  v1::TensorLayout& scalar = *layout.add_parts()->add_tensors();
  scalar.set_dtype("U8");
  scalar.set_box_count(2'000'000'000);
  EXPECT_THAT(Declare(daemon, layout.SerializeAsString(), ""), too_much("pieces on rank 0"));
  EXPECT_THAT(Declare(daemon, std::string(70 << 20, 'x'), ""), Not(absl::OkStatus()));

  if (std::getenv("TIEPOINT_TEST_SANITIZED") == nullptr) {
    EXPECT_LT(daemon.PeakResidentBytes(), 4 * kMaxDeclarationBytes);
  }
  EXPECT_THAT(NamesIn(root / "run"), IsEmpty());
  EXPECT_OK(Must(Checkpointer::Join(daemon.Url("/run")))->Save("a", {}));
}

}  // namespace
}  // namespace tiepoint::testing
