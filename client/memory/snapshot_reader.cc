#include "client/memory/snapshot_reader.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <tuple>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "base/status_macros.h"
#include "client/memory/keeper_calls.h"
#include "client/memory/kept_bytes.h"
#include "tiepoint/v1/offer.grpc.pb.h"

namespace tiepoint {
namespace {

// A keeper answers from memory, so one that takes longer has stalled.
constexpr absl::Duration kLongestAnswer = absl::Seconds(10);

class TextFile final : public ReadableFile {
 public:
  explicit TextFile(std::string text) : text_(std::move(text)) {}

  int64_t size() const override { return std::ssize(text_); }
  absl::Status ReadAt(int64_t offset, std::span<std::byte> out) const override {
    if (offset < 0 || offset > size() - std::ssize(out))
      return absl::DataLossError("it ends too early");
    if (!out.empty()) std::memcpy(out.data(), &text_[offset], out.size());
    return absl::OkStatus();
  }

 private:
  const std::string text_;
};

// The snapshot's commit, once there is one. Threads may share it.
class Commit {
 public:
  Commit(std::shared_ptr<RunBackend> run, CheckpointRef wanted)
      : run_(std::move(run)), wanted_(std::move(wanted)) {}

  std::shared_ptr<const CheckpointReader> Open() {
    const absl::MutexLock lock(mutex_);
    if (reader_ != nullptr) return reader_;
    if (const auto found = run_->Get(wanted_, /*with_state=*/false); found.ok())
      reader_ = run_->Open(*found, /*holds=*/true, {}).value_or(nullptr);
    return reader_;
  }

 private:
  const std::shared_ptr<RunBackend> run_;
  const CheckpointRef wanted_;
  absl::Mutex mutex_;
  std::shared_ptr<const CheckpointReader> reader_ ABSL_GUARDED_BY(mutex_);
};

// Compares the tables of an offer and of its commit. They may differ if a host with replicas that
// had drifted was lost in between.
bool HaveSameBytes(const NameTable& a, const NameTable& b) {
  const auto place = [](const auto& one) { return std::tie(one.file, one.bytes); };
  return std::ranges::equal(a, b, [&](const TableEntry& x, const TableEntry& y) {
    if (place(x) != place(y) || x.checksum != y.checksum) return false;
    if (x.rank_copies == nullptr || y.rank_copies == nullptr) return x.rank_copies == y.rank_copies;
    return std::ranges::equal(*x.rank_copies, *y.rank_copies, {}, place, place);
  });
}

class SnapshotReader final : public CheckpointReader {
 public:
  SnapshotReader(Info info, StoredCheckpoint description, Setting setting,
                 std::shared_ptr<const KeptBytes> bytes, std::shared_ptr<Commit> commit)
      : CheckpointReader(std::move(info), std::move(description), /*nearby=*/false,
                         std::move(setting)),
        bytes_(std::move(bytes)),
        commit_(std::move(commit)) {}

  absl::Status Fill(const Match& match, Company company, const WaitOptions& wait,
                    const ProgressFn& progress) const override {
    const absl::Status filled = bytes_->Fill(match.wants, progress);
    if (filled.ok()) return match.ZeroPadding();
    const auto stored = absl::IsDataLoss(filled) ? commit_->Open() : nullptr;
    if (stored == nullptr || !HaveSameBytes(stored_table(), stored->stored_table())) return filled;
    return stored->Fill(match, company, wait, progress);
  }

 private:
  const std::shared_ptr<const KeptBytes> bytes_;
  const std::shared_ptr<Commit> commit_;
};

absl::StatusOr<std::string> ReadAttached(const KeptBytes& bytes, int file, int64_t size) {
  std::string text(size, '\0');
  if (size == 0) return text;
  const Runs all(0, {}, {}, size);
  const Fragment whole{{{0}, {size}}, all, size, {text.data(), all}};
  TP_RETURN_IF_ERROR(
      bytes.Fill({{{&whole, file, 0}}}, [](int64_t, int64_t) { return absl::OkStatus(); }));
  return text;
}

// The files that a load opens: those of the description, and attached ones.
absl::StatusOr<std::string> ReadFile(const KeptBytes& bytes, Commit& commit,
                                     const v1::Manifest& manifest, std::string_view path) {
  const auto& described = bytes.directory().files();
  if (const auto found = described.find(path); found != described.end()) return found->second;
  const auto listed = std::ranges::find(manifest.files(), path, &v1::StoredFile::path);
  if (listed == manifest.files().end()) return absl::NotFoundError("there is no such file");
  const auto file = static_cast<int>(listed - manifest.files().begin());
  absl::StatusOr<std::string> text = ReadAttached(bytes, file, listed->size());
  const auto stored = text.ok() ? nullptr : commit.Open();
  return stored == nullptr ? text : stored->stored().ReadFile(path);
}

absl::StatusOr<v1::Directory> FetchDirectory(const v1::Verdict& resolved, absl::Duration limit) {
  TP_ASSIGN_OR_RETURN(const Connection keeper, ConnectToKeeper(resolved.offered_by()));
  v1::DirectoryRequest request;
  request.set_snapshot_id(resolved.checkpoint().manifest().id());
  grpc::ClientContext context;
  TP_ASSIGN_OR_RETURN(
      const v1::DirectoryResponse response,
      CallKeeper(keeper, context, &v1::OfferService::Stub::GetDirectory, request, limit));
  v1::Directory directory;
  if (!directory.ParseFromString(response.directory()))
    return absl::InternalError("it has no directory");
  return directory;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const CheckpointReader>> OpenOffered(
    const v1::Verdict& resolved, const std::shared_ptr<RunBackend>& run, int rank,
    Transport transport, const WaitOptions& wait) {
  // The other ranks must not give up on this one first.
  const absl::Duration limit = std::min(kLongestAnswer, wait.timeout.value_or(run->timeout()) / 3);
  absl::StatusOr<v1::Directory> directory = FetchDirectory(resolved, limit);
  TP_RETURN_IF_ERROR(SnapshotLost(directory.status()));
  const auto bytes =
      std::make_shared<const KeptBytes>(*std::move(directory), rank, transport, limit);
  Info info = ToInfo(resolved.checkpoint());
  info.in_memory = true;
  const auto commit = std::make_shared<Commit>(run, info);
  const auto open = [bytes, commit, manifest = resolved.checkpoint().manifest()](
                        std::string_view path,
                        Caching) -> absl::StatusOr<std::unique_ptr<ReadableFile>> {
    TP_ASSIGN_OR_RETURN(std::string text, ReadFile(*bytes, *commit, manifest, path));
    return std::make_unique<TextFile>(std::move(text));
  };
  absl::StatusOr<StoredCheckpoint> description = StoredCheckpoint::Open(open, info.path, info.id);
  TP_RETURN_IF_ERROR(SnapshotLost(description.status()));
  return std::make_shared<const SnapshotReader>(
      std::move(info), *std::move(description),
      CheckpointReader::Setting{.timeout = run->timeout(),
                                .advise = [](const absl::Status& failure) { return failure; },
                                .list_files = [] { return v1::ListFilesResponse(); }},
      bytes, commit);
}

}  // namespace tiepoint
