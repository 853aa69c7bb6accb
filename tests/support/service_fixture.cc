#include "tests/support/service_fixture.h"

#include <map>
#include <string>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "base/random_id.h"
#include "store/folder/folder_storage.h"
#include "store/format/safetensors.h"
#include "store/names.h"
#include "tests/support/proxy.h"

namespace tiepoint::testing {
namespace {

template <typename T>
absl::StatusOr<T> Agreed(std::vector<absl::StatusOr<T>> results) {
  for (const absl::StatusOr<T>& result : results) {
    EXPECT_EQ(result.status().code(), results[0].status().code()) << result.status();
    EXPECT_EQ(KindOf(result.status()), KindOf(results[0].status())) << result.status();
  }
  return std::move(results[0]);
}

}  // namespace

void OnThreads(int world_size, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(world_size);
  for (int rank = 0; rank < world_size; ++rank) threads.emplace_back(work, rank);
}

ServiceTest::ServiceTest() {
  server_options_.storage = Must(OpenFolderStorage(root_.path()));
  server_options_.block_size = 4096;
  server_options_.window_size = 8192;
  server_options_.windows_per_save = 3;
  server_options_.prune_wait = absl::Seconds(15);
  server_options_.listen.port = SparePort();
  job_options_.connect.timeout = absl::Seconds(60);
  job_options_.connect.on_warning = [this](const std::string& message) {
    const absl::MutexLock lock(warnings_mutex_);
    warnings_.push_back(message);
  };
  Restart();
}

void ServiceTest::Restart() {
  server_.reset();
  server_ = Must(Server::Start(server_options_));
}

std::vector<std::string> ServiceTest::TakeWarnings() {
  const absl::MutexLock lock(warnings_mutex_);
  return std::exchange(warnings_, {});
}

std::vector<std::string> ServiceTest::Listed() const {
  std::vector<std::string> names;
  for (const Info& info : Must(Client().List())) names.push_back(info.name);
  return names;
}

void ServiceTest::RunJob(int world_size, const std::function<void(int, Checkpointer&)>& work) {
  const std::string launch = RandomId();
  std::vector<std::unique_ptr<Checkpointer>> ranks;
  for (int rank = 0; rank < world_size; ++rank) {
    JobOptions options = job_options_;
    options.rank = rank;
    options.world_size = world_size;
    options.job_id = launch;
    ranks.push_back(Must(Checkpointer::Join(Target(), options)));
  }
  OnThreads(world_size, [&](int rank) {
    work(rank, *ranks[rank]);
    EXPECT_OK(ranks[rank]->Close());
  });
}

absl::StatusOr<Info> ServiceTest::Save(const std::string& name, const std::vector<Holding>& ranks,
                                       const SaveOptions& options) {
  std::vector<absl::StatusOr<Info>> results(ranks.size());
  RunJob(static_cast<int>(ranks.size()), [&](int rank, Checkpointer& checkpointer) {
    results[rank] = checkpointer.Save(name, ranks[rank].state, options);
  });
  return Agreed(std::move(results));
}

absl::StatusOr<Loaded> ServiceTest::Load(const std::string& name, const std::vector<Holding>& ranks,
                                         const LoadOptions& options) {
  std::vector<absl::StatusOr<Loaded>> results(ranks.size());
  RunJob(static_cast<int>(ranks.size()), [&](int rank, Checkpointer& checkpointer) {
    results[rank] = checkpointer.Load(name, ranks[rank].state, options);
  });
  return Agreed(std::move(results));
}

absl::StatusOr<Info> ServiceTest::SaveWhole(const std::string& name,
                                            const std::vector<Whole>& tensors,
                                            const SaveOptions& options) {
  std::vector<Holding> ranks(1);
  for (const Whole& tensor : tensors) ranks[0].Add(tensor);
  return Save(name, ranks, options);
}

void ServiceTest::ExpectRefused(const std::vector<Holding>& ranks,
                                const ::testing::Matcher<absl::Status>& matcher) {
  ASSERT_OK(SaveWhole("older", {Make("kept", {3})}, {.overwrite = true}));
  const auto before = FilesIn(PathOf("older"));
  const auto listed = Listed();
  RunJob(static_cast<int>(ranks.size()), [&](int rank, Checkpointer& checkpointer) {
    EXPECT_THAT(checkpointer.Save("refused", ranks[rank].state).status(), matcher)
        << "rank " << rank;
  });
  EXPECT_EQ(Listed(), listed);
  EXPECT_EQ(FilesIn(PathOf("older")), before);
  ExpectNoLeftovers();
}

void ServiceTest::ExpectLoads(const std::string& name, const std::vector<Whole>& tensors,
                              const std::vector<int>& world_sizes) {
  for (const int world_size : world_sizes) {
    std::vector<Holding> ranks = Destinations(world_size);
    for (int rank = 0; rank < world_size; ++rank) {
      for (const Whole& tensor : tensors) {
        ranks[rank].Add(tensor,
                        tensor.shape.empty() ? Box{} : Chunk(tensor.shape, 0, rank, world_size));
      }
    }
    ASSERT_OK(Load(name, ranks));
    for (const Holding& rank : ranks)
      EXPECT_TRUE(rank.IsLoaded()) << "at world size " << world_size;
  }
}

void ServiceTest::ExpectStored(const std::string& name, const std::vector<Whole>& tensors) const {
  using Contents = std::multimap<std::string, std::tuple<DType, Shape, std::string>>;
  Contents expected;
  for (const Whole& tensor : tensors)
    expected.insert({tensor.name, {tensor.dtype, tensor.shape, tensor.bytes}});
  Contents stored;
  const auto folder = Must(OpenFolderStorage(PathOf(name)));
  for (const std::string& file : NamesIn(PathOf(name))) {
    if (!file.ends_with(".safetensors")) continue;
    const std::string bytes = ReadBytes(folder->Locate(file));
    const auto header = Must(ReadSafetensorsHeader(*Must(folder->Open(file, Caching::kCached))));
    EXPECT_EQ(header.data_offset % 4096, 0);
    for (const SafetensorsEntry& entry : header.entries) {
      EXPECT_EQ(entry.bytes.begin % std::max(BitWidth(entry.dtype) / 8, 1), 0) << entry.name;
      stored.insert({entry.name,
                     {entry.dtype, entry.shape,
                      bytes.substr(header.data_offset + entry.bytes.begin, entry.bytes.size())}});
    }
  }
  EXPECT_TRUE(stored == expected) << stored.size() << " tensors stored, " << expected.size()
                                  << " expected";
}

void ServiceTest::ExpectNoLeftovers() const {
  for (const auto folder : {kStagingFolder, kTrashFolder, kLeaseFolder, kReplacedFolder,
                            kLeavingFolder, kRetiringFolder, kOverwriteFolder}) {
    EXPECT_TRUE(Eventually([&] { return NamesIn(PathOf(std::string(folder))).empty(); })) << folder;
  }
}

}  // namespace tiepoint::testing
