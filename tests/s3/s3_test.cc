// The commit in an object store, against the real one that TIEPOINT_TEST_S3 names.

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "base/random_id.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "store/catalogue/commit.h"
#include "store/catalogue/strip.h"
#include "store/names.h"
#include "store/open_storage.h"
#include "store/s3/object_storage.h"
#include "store/s3/s3_bucket.h"
#include "tests/support/scenarios.h"
#include "tests/support/service_fixture.h"
#include "tiepoint/v1/journal.pb.h"

namespace tiepoint::testing {
namespace {

using ::testing::AnyOfArray;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Key;
using ::testing::Not;
using ::testing::StartsWith;
using ::testing::UnorderedElementsAreArray;

std::string NewRoot() { return JoinPath(std::getenv("TIEPOINT_TEST_S3"), RandomId()); }

// What lies below `prefix` in another bucket. It asks a hook before and after each call. A failure
// afterwards is an answer that was lost.
class HookedBucket : public Bucket {
 public:
  using Hook = std::function<absl::Status(bool done)>;

  HookedBucket(std::shared_ptr<Bucket> real, Hook hook, std::string prefix = "")
      : real_(std::move(real)), hook_(std::move(hook)), prefix_(std::move(prefix)) {}

  std::string Locate(std::string_view key) const override {
    return real_->Locate(JoinPath(prefix_, key));
  }
  absl::StatusOr<Object> Head(std::string_view key) override { return Hooked(&Bucket::Head, key); }
  absl::StatusOr<Object> Get(std::string_view key) override {
    absl::StatusOr<Object> object = Hooked(&Bucket::Get, key);
    if (object.ok() && expired.contains(std::string(key))) object->age += absl::Minutes(4);
    return object;
  }
  absl::Status Read(std::string_view key, std::string_view version, int64_t offset,
                    std::span<std::byte> out) override {
    return Hooked(&Bucket::Read, key, version, offset, out);
  }
  absl::Status Put(std::string_view key, std::string_view contents,
                   std::string_view condition) override {
    return Hooked(&Bucket::Put, key, contents, condition);
  }
  absl::Status Delete(std::string_view key) override {
    if (before_delete) TP_RETURN_IF_ERROR(before_delete(key));
    return Hooked(&Bucket::Delete, key);
  }
  absl::StatusOr<std::vector<std::string>> List(std::string_view directory) override {
    return Hooked(&Bucket::List, directory);
  }
  absl::StatusOr<Tree> ListTree(std::string_view directory) override {
    return Hooked(&Bucket::ListTree, directory);
  }
  absl::StatusOr<std::string> StartUpload(std::string_view key) override {
    return Hooked(&Bucket::StartUpload, key);
  }
  absl::StatusOr<std::string> UploadPart(std::string_view key, std::string_view upload, int number,
                                         std::span<const std::byte> bytes) override {
    return Hooked(&Bucket::UploadPart, key, upload, number, bytes);
  }
  absl::Status CompleteUpload(std::string_view key, std::string_view upload,
                              std::span<const std::string> receipts) override {
    return Hooked(&Bucket::CompleteUpload, key, upload, receipts);
  }
  absl::Status AbortUpload(std::string_view key, std::string_view upload) override {
    return Hooked(&Bucket::AbortUpload, key, upload);
  }
  absl::StatusOr<std::vector<std::string>> ListUploads(std::string_view key) override {
    return Hooked(&Bucket::ListUploads, key);
  }

  std::function<absl::Status(std::string_view key)> before_delete;
  std::set<std::string> expired;  // keys that seem old

 private:
  template <typename Result, typename... Parameters, typename... Arguments>
  Result Hooked(Result (Bucket::*method)(Parameters...), std::string_view key,
                Arguments... arguments) {
    TP_RETURN_IF_ERROR(hook_(/*done=*/false));
    Result result = (*real_.*method)(JoinPath(prefix_, key), arguments...);
    TP_RETURN_IF_ERROR(hook_(/*done=*/true));
    return result;
  }

  const std::shared_ptr<Bucket> real_;
  const Hook hook_;
  const std::string prefix_;
};

absl::Status Pass(bool /*done*/) { return absl::OkStatus(); }

// A client takes as long to make as dozens of requests, so the runs of one test share theirs.
std::shared_ptr<Bucket> NewClient() {
  return Must(OpenS3Bucket(NewRoot().substr(kS3Scheme.size())));
}

// Where nothing may be left once dead attempts have been cleared.
constexpr std::array kPassingFolders = {kStagingFolder,  kTrashFolder,    kLeaseFolder,
                                        kReplacedFolder, kLeavingFolder,  kNameFolder,
                                        kRetiringFolder, kOverwriteFolder};

// Something for each object, by its key.
using Objects = std::map<std::string, std::string>;

// A run under a new prefix. It skips the probe, which has tests of its own.
struct FreshRun {
  explicit FreshRun(std::shared_ptr<Bucket> client = NewClient())
      : bucket(std::make_shared<HookedBucket>(std::move(client), Pass, RandomId())) {
    bucket->set_known_fit();
  }

  Objects Versions() const {
    const Bucket::Tree tree = Must(bucket->ListTree(""));
    EXPECT_THAT(tree.skipped, IsEmpty());
    Objects versions;
    for (const auto& [key, object] : tree.objects) versions[key] = object.version;
    return versions;
  }

  Objects Contents() const {
    Objects objects = Versions();
    for (auto& [key, value] : objects) value = Must(bucket->Get(key)).contents;
    return objects;
  }

  void Fill(const Objects& contents) const {
    for (const auto& [key, bytes] : contents) ASSERT_OK(bucket->Put(key, bytes, Bucket::kAlways));
  }

  std::shared_ptr<Storage> With(HookedBucket::Hook hook) const {
    auto hooked = std::make_shared<HookedBucket>(bucket, std::move(hook));
    hooked->set_known_fit();
    return MakeObjectStorage(std::move(hooked));
  }

  // After clearing, nothing is left but listed checkpoints and `foreign`. Returns the versions.
  Objects ExpectTidy(const std::string& foreign = "") const {
    const Catalogue run(storage, "run");
    EXPECT_OK(ClearDeadAttempts(run));
    Objects left = Versions();
    for (const std::string_view folder : kPassingFolders)
      EXPECT_THAT(left, Not(Contains(Key(StartsWith(run.Path(folder) + "/")))));
    for (const std::string name : {"a", "b"}) {
      const std::optional<Listed> listed = Must(run.Find(name));
      const bool is_stripped = listed && listed->manifest().has_stripped();
      for (const std::string path :
           {"model.safetensors", "state/blocks.bin", "state/table.pb", "tiepoint.json"}) {
        const std::string key = JoinPath(JoinPath("run", name), path);
        EXPECT_THAT(Must(bucket->ListUploads(key)), IsEmpty()) << key;
        // A strip that failed late leaves the old checksums to the next one.
        if (is_stripped && path == "state/blocks.bin") continue;
        EXPECT_EQ(left.contains(key), listed.has_value()) << key;
      }
    }
    EXPECT_TRUE(foreign.empty() || left.contains(foreign));
    return left;
  }

  const std::shared_ptr<Bucket> bucket;
  const std::shared_ptr<Storage> storage = MakeObjectStorage(bucket);
};

enum Fault { kRefused, kAnswerLost, kDeath };

class S3FaultTest : public ::testing::TestWithParam<std::tuple<Scenario, Fault>> {};

TEST_P(S3FaultTest, AFailureOfAnyCallLeavesWhatTheAnswerSays) {
  const auto& [scenario, fault] = GetParam();
  const auto client = NewClient();
  // Copying a run takes far fewer requests than making it.
  const FreshRun original(client);
  scenario.prepare(original.storage);
  const Objects prepared = original.Contents();
  int failures = 0;
  for (int nth = 0; !HasFailure(); ++nth) {
    const FreshRun fresh(client);
    fresh.Fill(prepared);
    std::atomic<int> left = nth;
    const auto faulty = fresh.With([&](bool done) {
      if (done != (fault == kAnswerLost)) return absl::OkStatus();
      const int now = left--;
      return now == 0 || (now < 0 && fault == kDeath) ? StorageError(EIO, "reach", "the store")
                                                      : absl::OkStatus();
    });
    const absl::Status answer = scenario.act(faulty, [](const absl::Status&) {});
    if (left >= 0) break;
    SCOPED_TRACE(::testing::Message() << "call " << nth << ": " << answer);
    failures += answer.ok() ? 0 : 1;
    EXPECT_TRUE(answer.ok() || KindOf(answer) != ErrorKind::kNone);
    EXPECT_THAT(StateOf(fresh.storage), AnyOfArray(scenario.Allowed(answer)));
    const Objects before = fresh.Versions();
    if (fresh.ExpectTidy(scenario.foreign_file) == before) continue;
    EXPECT_THAT(StateOf(fresh.storage), AnyOfArray(scenario.Allowed(answer)));
  }
  EXPECT_GE(failures, 4);
}

INSTANTIATE_TEST_SUITE_P(
    Changes, S3FaultTest,
    ::testing::Combine(::testing::ValuesIn(Scenarios(/*with_overwrite=*/false)),
                       ::testing::Values(kRefused, kAnswerLost, kDeath)));

// The strip freezes at each call in turn, for longer than its leases. Meanwhile the checkpoint is
// deleted, and saved again under its name.
TEST(S3Test, AFrozenStripThatThawsHarmsNoSuccessor) {
  const auto client = NewClient();
  const FreshRun original(client);
  ASSERT_OK(SaveTrained(original.storage, "a", 1));
  ASSERT_OK(SaveTrained(original.storage, "b", 2));
  const Objects prepared = original.Contents();
  for (int nth = 0; !HasFailure(); ++nth) {
    SCOPED_TRACE(nth);
    const FreshRun fresh(client);
    fresh.Fill(prepared);
    std::atomic<int> left = nth;
    absl::Notification thaw;
    std::atomic<bool> ended = false;
    std::jthread frozen([&] {
      const Catalogue run(fresh.With([&](bool done) {
        if (!done && left-- <= 0) thaw.WaitForNotification();
        return absl::OkStatus();
      }),
                          "run");
      Strip(run, ReferenceTo("a"), IgnoreProgress).IgnoreError();
      ended = true;
    });
    ASSERT_TRUE(Eventually([&] { return left < 0 || ended; }));
    if (ended) break;
    const auto later = std::make_shared<HookedBucket>(fresh.bucket, Pass);
    later->set_known_fit();
    for (const auto& [key, version] : fresh.Versions()) later->expired.insert(key);
    EXPECT_OK(Delete({MakeObjectStorage(later), "run"}, ReferenceTo("a")));
    EXPECT_OK(SaveTrained(MakeObjectStorage(later), "a", 3));
    thaw.Notify();
    frozen.join();
    EXPECT_EQ(StateOf(fresh.storage), "b=2 a=3");
  }
}

// One coordinator freezes at each call in turn, for longer than its lease. Another saves the name.
TEST(S3Test, AFrozenSaverThatThawsHarmsNoWinner) {
  std::set<std::string> outcomes;
  const auto client = NewClient();
  for (int nth = 0; !HasFailure(); ++nth) {
    SCOPED_TRACE(nth);
    const FreshRun fresh(client);
    std::atomic<int> left = nth;
    std::atomic<bool> ended = false;
    absl::Notification thaw;
    absl::Status first;
    std::jthread frozen([&] {
      first = SaveStep(fresh.With([&](bool done) {
        if (!done && left-- <= 0) thaw.WaitForNotification();
        return absl::OkStatus();
      }),
                       "a", 1);
      ended = true;
    });
    ASSERT_TRUE(Eventually([&] { return left < 0 || ended; }));
    if (ended) break;
    absl::SleepFor(absl::Milliseconds(30));
    EXPECT_OK(fresh.storage->Remove(JoinPath("run", kLeaseFolder)));
    const absl::Status second = SaveStep(fresh.storage, "a", 2);
    thaw.Notify();
    frozen.join();
    EXPECT_NE(first.ok(), second.ok()) << first << second;
    EXPECT_EQ(StateOf(fresh.storage), first.ok() ? "a=1" : "a=2");
    outcomes.insert(StateOf(fresh.storage));
    fresh.ExpectTidy();
  }
  EXPECT_THAT(outcomes, ElementsAre("a=1", "a=2"));
}

TEST(S3Test, OfJobsThatRaceForANameOneWinsWhole) {
  for (int round = 0; round < 10; ++round) {
    const FreshRun fresh;
    std::atomic<int> winners = 0;
    OnThreads(4, [&](int job) {
      const absl::Status status = SaveStep(fresh.storage, "a", job);
      winners += status.ok() ? 1 : 0;
      if (status.ok()) {
        EXPECT_EQ(StateOf(fresh.storage), "a=" + std::to_string(job));
      } else {
        EXPECT_THAT(status, Fails(Code::kAlreadyExists, "cannot overwrite"));
      }
    });
    EXPECT_EQ(winners, 1);
    fresh.ExpectTidy();
  }
}

TEST(S3Test, AProbeThatIsCutShortIsClearedLikeAnAttempt) {
  for (int nth = 0; !HasFailure(); ++nth) {
    const FreshRun fresh;
    std::atomic<int> left = nth;
    const auto dying = std::make_shared<HookedBucket>(fresh.bucket, [&](bool done) {
      return done || left-- > 0 ? absl::OkStatus() : StorageError(EIO, "reach", "the store");
    });
    const absl::Status fit = CheckFit({MakeObjectStorage(dying), "run"});
    if (left >= 0) {
      EXPECT_OK(fit);
      EXPECT_THAT(Must(fresh.bucket->ListTree("")).objects, IsEmpty());
      break;
    }
    EXPECT_FALSE(absl::IsUnimplemented(fit)) << fit;
    EXPECT_THAT(LeftAfterClearing(fresh.storage), IsEmpty());
  }
}

TEST(S3Test, TheClaimOfADeadProcessIsTakenOver) {
  const FreshRun fresh;
  v1::Journal journal;
  journal.set_owner("dead");
  journal.set_name("a");
  journal.add_files()->set_path("model.safetensors");
  ASSERT_OK(WriteFile(*fresh.storage, "run/.tiepoint/names/a", journal.SerializeAsString()));
  ASSERT_OK(WriteFile(*fresh.storage, "run/a/model.safetensors", "half a commit"));
  ASSERT_OK(SaveStep(fresh.storage, "a", 1));
  EXPECT_EQ(StateOf(fresh.storage), "a=1");
  fresh.ExpectTidy();
}

// The store turns a removal away for so long that another process clears up and saves the name.
TEST(S3Test, ARemovalThatIsRetriedLateHarmsNoSuccessor) {
  const FreshRun fresh;
  ASSERT_OK(SaveStep(fresh.storage, "a", 1));
  const auto slow = std::make_shared<HookedBucket>(fresh.bucket, Pass);
  slow->before_delete = [&, first = true](std::string_view key) mutable {
    if (key != "run/a/tiepoint.json" || !std::exchange(first, false)) return absl::OkStatus();
    // The removal's own limit allows no retry.
    const RetryScope retries({});
    EXPECT_OK(fresh.storage->Remove(JoinPath("run", kLeaseFolder)));
    EXPECT_OK(Delete({fresh.storage, "run"}, ReferenceTo("a")));
    EXPECT_OK(SaveStep(fresh.storage, "a", 2));
    return absl::UnavailableError("slow down");
  };
  EXPECT_THAT(Delete({MakeObjectStorage(slow), "run"}, ReferenceTo("a")),
              Fails(Code::kAborted, "taken over"));
  EXPECT_EQ(StateOf(fresh.storage), "a=2");
  fresh.ExpectTidy();
}

TEST(S3Test, ARemovalThatWakesUpAfterItsLeaseHasExpiredHarmsNoSuccessor) {
  for (const std::string frozen_at : {"run/a/tiepoint.json", "run/a/model.safetensors"}) {
    const FreshRun fresh;
    ASSERT_OK(SaveStep(fresh.storage, "a", 1));
    const auto frozen = std::make_shared<HookedBucket>(fresh.bucket, Pass);
    const auto later = std::make_shared<HookedBucket>(fresh.bucket, Pass);
    std::atomic<bool> first = true;
    frozen->before_delete = [&](std::string_view key) {
      if (key != frozen_at || !first.exchange(false)) return absl::OkStatus();
      const RetryScope retries({});
      // To the others, three minutes have passed without a renewal.
      for (const std::string& lease : Must(fresh.storage->List(JoinPath("run", kLeaseFolder))))
        later->expired.insert(JoinPath(JoinPath("run", kLeaseFolder), lease));
      const auto storage = MakeObjectStorage(later);
      Delete({storage, "run"}, ReferenceTo("a")).IgnoreError();
      EXPECT_OK(SaveStep(storage, "a", 2));
      return absl::OkStatus();
    };
    Delete({MakeObjectStorage(frozen), "run"}, ReferenceTo("a")).IgnoreError();
    EXPECT_EQ(StateOf(fresh.storage), "a=2") << frozen_at;
  }
}

TEST(S3Test, ATreeHasWhatHeadAndGetSay) {
  const FreshRun fresh;
  ASSERT_OK(SaveStep(fresh.storage, "a", 1));
  ASSERT_OK(WriteFile(*fresh.storage, "run/notes", "text"));
  ASSERT_OK(WriteFile(*fresh.storage, "runs", "beside it"));
  ASSERT_OK(fresh.bucket->StartUpload("run/b/unfinished"));
  const Bucket::Tree tree = Must(fresh.bucket->ListTree("run"));
  EXPECT_THAT(tree.skipped, IsEmpty());
  EXPECT_TRUE(tree.objects.contains("notes") && tree.objects.contains("a/state/table.pb"));
  for (const auto& [key, listed] : tree.objects) {
    for (const auto& found : {fresh.bucket->Head("run/" + key), fresh.bucket->Get("run/" + key)}) {
      ASSERT_OK(found);
      EXPECT_EQ(listed.size, found->size);
      EXPECT_EQ(listed.version, found->version);
      EXPECT_EQ(listed.modified, found->modified);
    }
    EXPECT_GT(listed.modified, absl::UnixEpoch());
  }
  EXPECT_THAT(Must(fresh.bucket->List("run")), ElementsAre(".tiepoint/", "a/", "notes"));
}

TEST(S3Test, TheUploadsOfAKeyAreFoundAmongItsNeighbours) {
  const FreshRun fresh;
  std::vector<std::string> uploads;
  for (int i = 0; i < 4; ++i) {
    uploads.push_back(Must(fresh.bucket->StartUpload("a/file")));
    ASSERT_OK(fresh.bucket->StartUpload("a/file2"));
  }
  EXPECT_THAT(Must(fresh.bucket->ListUploads("a/file")), UnorderedElementsAreArray(uploads));
}

TEST(S3Test, ObjectsOfOthersUnderANameAreNotTouched) {
  const FreshRun fresh;
  ASSERT_OK(WriteFile(*fresh.storage, "run/a/model.safetensors", "precious"));
  EXPECT_THAT(SaveStep(fresh.storage, "a", 1), Fails(Code::kAlreadyExists));
  EXPECT_EQ(Must(fresh.bucket->Get("run/a/model.safetensors")).contents, "precious");
}

using S3ServiceTest = ServiceTest;

TEST_F(S3ServiceTest, SeveralWritersUploadTheSameBytesAsAFolderGets) {
  const std::vector<Whole> tensors = {Make("big", {1100, 8000}), Make("small", {3, 3})};
  std::vector<Holding> ranks(2);
  for (int rank = 0; rank < 2; ++rank) {
    for (const Whole& tensor : tensors) ranks[rank].Add(tensor, Chunk(tensor.shape, 1, rank, 2));
    ranks[rank].state.files["empty file"] = "";
  }
  server_options_.window_size = 1 << 20;
  Restart();
  ASSERT_OK(Save("a", ranks));

  const auto storage = server_options_.storage = Must(OpenStorage(NewRoot()));
  Restart();
  ServerOptions options = server_options_;
  options.listen.port = 0;
  options.writer_of = server_->address();
  const auto writer = Must(Server::Start(options));
  ASSERT_TRUE(Eventually([&] { return writer->Registered().ok(); }));
  ASSERT_OK(Save("a", ranks));
  for (const auto& [path, bytes] : FilesIn(PathOf("a"))) {
    if (path == kManifestFile) continue;
    EXPECT_TRUE(Must(ReadAll(*Must(storage->Open("run/a/" + path, Caching::kCached)), 1 << 30)) ==
                bytes)
        << path;
  }
  EXPECT_OK(Client().Verify("a"));
  for (const Transport transport : {Transport::kAuto, Transport::kGrpc}) {
    job_options_.connect.transport = transport;
    ExpectLoads("a", tensors, {3});
  }
}

TEST_F(S3ServiceTest, ATensorTooLargeForOneObjectIsRefused) {
  const char byte = 0;
  State state;
  state.model.Add("w", {DType::kU8, {100'000'000'000}, {{All({100'000'000'000}), &byte, {0}}}});
  EXPECT_THAT(Must(Checkpointer::Join(NewRoot()))->Save("a", state),
              Fails(Code::kResourceExhausted, "'model.safetensors'", "83.9 GB"));
}

}  // namespace
}  // namespace tiepoint::testing
