#include "tests/support/memory_storage.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/posix.h"
#include "base/status_macros.h"

namespace tiepoint::testing {
namespace {

struct Node {
  std::string bytes;
  std::string synced_bytes;
  bool is_folder = false;
};

// Directories' entries: the node that a name in a directory leads to. The root is node 0.
using Entry = std::pair<int, std::string>;
using Tree = std::map<Entry, int>;
constexpr int kNone = -1;
// An atomic change.
using Change = std::map<Entry, int>;

void Apply(const Change& change, Tree& tree) {
  for (const auto& [entry, node] : change) {
    tree.erase(entry);
    if (node != kNone) tree[entry] = node;
  }
}

bool Overlap(const Change& a, const Change& b) {
  return std::ranges::any_of(a, [&](const auto& edit) { return b.contains(edit.first); });
}

class Memory : public MemoryStorage {
 public:
  void SetHook(Hook hook) override {
    const std::scoped_lock lock(mutex_);
    hook_ = std::move(hook);
  }

  void SyncAll() override {
    const std::scoped_lock lock(mutex_);
    Persist(std::vector(pending_.size(), true));
  }

  std::vector<std::shared_ptr<Storage>> PowerCuts(bool afresh) override {
    const std::scoped_lock lock(mutex_);
    if (afresh) seen_.clear();
    const size_t count = pending_.size();
    std::vector<std::vector<bool>> choices = {std::vector(count, false), std::vector(count, true)};
    for (size_t i = 0; i < count; ++i) {
      choices.push_back(choices[0]);
      choices.back()[i] = true;
      choices.back() = WithEarlier(choices.back());
      choices.push_back(choices[1]);
      choices.back()[i] = false;
      for (size_t later = i + 1; later < count; ++later) {
        for (size_t lost = i; lost < later; ++lost) {
          if (!choices.back()[lost] && Overlap(pending_[lost], pending_[later]))
            choices.back()[later] = false;
        }
      }
    }
    std::vector<std::shared_ptr<Storage>> images;
    for (const std::vector<bool>& kept : choices) {
      Tree tree = durable_;
      for (size_t i = 0; i < count; ++i) {
        if (kept[i]) Apply(pending_[i], tree);
      }
      if (!seen_.insert(Looks(tree, 0)).second) continue;
      auto image = std::make_shared<Memory>();
      image->nodes_ = nodes_;
      for (Node& node : image->nodes_) node.bytes = node.synced_bytes;
      image->live_ = image->durable_ = std::move(tree);
      images.push_back(std::move(image));
    }
    return images;
  }

  std::string Locate(std::string_view path) const override { return JoinPath("/dev/null", path); }

  absl::StatusOr<bool> Exists(std::string_view path) override {
    const std::scoped_lock lock(mutex_);
    TP_RETURN_IF_ERROR(Call("exists", path));
    return Find(path) != kNone;
  }

  absl::StatusOr<FileStatus> Stat(std::string_view path) override {
    const std::scoped_lock lock(mutex_);
    TP_RETURN_IF_ERROR(Call("stat", path));
    if (Find(path) == kNone) return FileStatus();
    const Node& node = nodes_[Find(path)];
    return FileStatus{.kind = node.is_folder ? FileStatus::Kind::kFolder : FileStatus::Kind::kFile,
                      .size = std::ssize(node.bytes),
                      .inode = static_cast<uint64_t>(Find(path))};
  }

  absl::StatusOr<std::vector<std::string>> List(std::string_view directory) override {
    const std::scoped_lock lock(mutex_);
    TP_RETURN_IF_ERROR(Call("list", directory));
    return Names(live_, Find(directory));
  }

  absl::StatusOr<std::unique_ptr<ReadableFile>> Open(std::string_view path,
                                                     Caching /*caching*/) override {
    const std::scoped_lock lock(mutex_);
    TP_RETURN_IF_ERROR(Call("open", path));
    if (Find(path) == kNone) return StorageError(ENOENT, "open", path);
    return std::make_unique<Reader>(nodes_[Find(path)].bytes);
  }

  absl::StatusOr<std::unique_ptr<WritableFile>> Create(std::string_view path,
                                                       int64_t size) override {
    const std::scoped_lock lock(mutex_);
    TP_RETURN_IF_ERROR(Add("create", path, {.bytes = std::string(size, '\0')}));
    return std::make_unique<Writer>(*this, path);
  }

  absl::StatusOr<std::unique_ptr<WritableFile>> Reopen(const SharedFile& file,
                                                       int64_t /*window_size*/) override {
    const std::scoped_lock lock(mutex_);
    TP_RETURN_IF_ERROR(Call("reopen", file.path));
    if (Find(file.path) == kNone) return StorageError(ENOENT, "open", file.path);
    return std::make_unique<Writer>(*this, file.path);
  }

  absl::Status MakeDirectories(std::string_view directory) override {
    const std::scoped_lock lock(mutex_);
    if (Find(directory) != kNone) return absl::OkStatus();
    TP_RETURN_IF_ERROR(MakeDirectories(ParentOf(directory)));
    TP_RETURN_IF_ERROR(MakeDirectory(directory));
    SyncEntries(Find(ParentOf(directory)));
    return absl::OkStatus();
  }

  absl::Status MakeDirectory(std::string_view directory) override {
    const std::scoped_lock lock(mutex_);
    return Add("mkdir", directory, {.is_folder = true});
  }

  absl::Status SyncDirectory(std::string_view directory) override {
    const std::scoped_lock lock(mutex_);
    const absl::Status status = Call("sync", directory);
    if (!status.ok()) return absl::IsCancelled(status) ? absl::OkStatus() : status;
    if (Find(directory) == kNone) return StorageError(ENOENT, "sync", directory);
    SyncEntries(Find(directory));
    return absl::OkStatus();
  }

  absl::Status Rename(std::string_view from, std::string_view to) override {
    const std::scoped_lock lock(mutex_);
    TP_RETURN_IF_ERROR(Call("rename", to));
    if (Find(from) == kNone || Find(ParentOf(to)) == kNone)
      return StorageError(ENOENT, "rename", from);
    if (Find(to) != kNone) return StorageError(EEXIST, "rename to", to);
    Record({{EntryOf(from), kNone}, {EntryOf(to), Find(from)}});
    return absl::OkStatus();
  }

  absl::Status Link(std::string_view from, std::string_view to) override {
    const std::scoped_lock lock(mutex_);
    TP_RETURN_IF_ERROR(Call("link", to));
    if (Find(from) == kNone || Find(ParentOf(to)) == kNone)
      return StorageError(ENOENT, "link", from);
    Record({{EntryOf(to), Find(from)}});
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<EnteredFolder>> Enter(std::string_view directory) override {
    return std::make_unique<Entered>(*this, directory);
  }

  absl::Status Exchange(std::string_view a, std::string_view b) override {
    const std::scoped_lock lock(mutex_);
    TP_RETURN_IF_ERROR(Call("exchange", b));
    if (Find(a) == kNone || Find(b) == kNone) return StorageError(ENOENT, "exchange", a);
    Record({{EntryOf(a), Find(b)}, {EntryOf(b), Find(a)}});
    return absl::OkStatus();
  }

  absl::Status Remove(std::string_view path) override {
    const std::scoped_lock lock(mutex_);
    for (const std::string& name : Names(live_, Find(path)))
      TP_RETURN_IF_ERROR(Remove(JoinPath(path, name)));
    TP_RETURN_IF_ERROR(Call("remove", path));
    if (Find(path) != kNone) Record({{EntryOf(path), kNone}});
    return absl::OkStatus();
  }

  absl::StatusOr<bool> RemoveIfEmpty(std::string_view directory) override {
    const std::scoped_lock lock(mutex_);
    TP_RETURN_IF_ERROR(Call("rmdir", directory));
    if (!Names(live_, Find(directory)).empty()) return false;
    if (Find(directory) != kNone) Record({{EntryOf(directory), kNone}});
    return true;
  }

  absl::StatusOr<std::unique_ptr<Lease>> TakeLease(std::string_view path) override {
    const std::scoped_lock lock(mutex_);
    TP_RETURN_IF_ERROR(Add("lease", path, {}));
    leased_.emplace(path);
    return std::make_unique<Held>(*this, path);
  }

  absl::StatusOr<bool> IsLeased(std::string_view path) override {
    const std::scoped_lock lock(mutex_);
    TP_RETURN_IF_ERROR(Call("leased", path));
    return leased_.contains(std::string(path));
  }

 private:
  class Reader : public ReadableFile {
   public:
    explicit Reader(std::string bytes) : bytes_(std::move(bytes)) {}
    int64_t size() const override { return std::ssize(bytes_); }
    absl::Status ReadAt(int64_t offset, std::span<std::byte> out) const override {
      if (offset + std::ssize(out) > size()) return absl::DataLossError("it ends early");
      bytes_.copy(reinterpret_cast<char*>(out.data()), out.size(), offset);
      return absl::OkStatus();
    }

   private:
    const std::string bytes_;
  };

  class Writer : public WritableFile {
   public:
    Writer(Memory& memory, std::string_view path)
        : memory_(memory), path_(path), node_(memory.Find(path)) {}
    absl::Status WriteAt(int64_t offset, std::span<const std::byte> bytes) override {
      const std::scoped_lock lock(memory_.mutex_);
      const absl::Status status = memory_.Call("write", path_);
      std::memcpy(&memory_.nodes_[node_].bytes[offset], bytes.data(),
                  bytes.size() / (status.ok() ? 1 : 2));
      return status;
    }
    absl::Status Finish() override {
      const std::scoped_lock lock(memory_.mutex_);
      const absl::Status status = memory_.Call("finish", path_);
      if (status.ok()) memory_.nodes_[node_].synced_bytes = memory_.nodes_[node_].bytes;
      return absl::IsCancelled(status) ? absl::OkStatus() : status;
    }

   private:
    Memory& memory_;
    const std::string path_;
    const int node_;
  };

  // It goes by the folder's path, which does for tests in which nothing else moves that folder.
  class Entered : public EnteredFolder {
   public:
    Entered(Memory& memory, std::string_view path) : memory_(memory), path_(path) {}

    absl::StatusOr<std::unique_ptr<ReadableFile>> Open(std::string_view inner) override {
      return memory_.Open(JoinPath(path_, inner), Caching::kCached);
    }
    absl::Status MoveIn(std::string_view outer, std::string_view inner,
                        uint32_t /*withheld*/) override {
      const std::scoped_lock lock(memory_.mutex_);
      const std::string to = JoinPath(path_, inner);
      TP_RETURN_IF_ERROR(memory_.Call("move in", to));
      if (memory_.Find(outer) == kNone) return StorageError(ENOENT, "rename", outer);
      memory_.Record({{memory_.EntryOf(outer), kNone}, {memory_.EntryOf(to), memory_.Find(outer)}});
      return absl::OkStatus();
    }
    absl::Status MoveOut(std::string_view inner, std::string_view outer) override {
      return memory_.Rename(JoinPath(path_, inner), outer);
    }
    absl::Status SyncDirectory(std::string_view inner) override {
      return memory_.SyncDirectory(JoinPath(path_, inner));
    }

   private:
    Memory& memory_;
    const std::string path_;
  };

  class Held : public Lease {
   public:
    Held(Memory& memory, std::string_view path) : memory_(memory), path_(path) {}
    ~Held() override {
      const std::scoped_lock lock(memory_.mutex_);
      memory_.leased_.erase(path_);
      memory_.Remove(path_).IgnoreError();
    }

   private:
    Memory& memory_;
    const std::string path_;
  };

  static std::string_view ParentOf(std::string_view path) {
    const size_t slash = path.rfind('/');
    return path.substr(0, slash == std::string_view::npos ? 0 : slash);
  }

  static std::vector<std::string> Names(const Tree& tree, int directory) {
    std::vector<std::string> names;
    for (auto at = tree.lower_bound({directory, ""});
         at != tree.end() && at->first.first == directory; ++at) {
      names.push_back(at->first.second);
    }
    return names;
  }

  // Equal for trees that differ only in what can never come back into the run. Staging can, once an
  // overwrite has left its note.
  std::string Looks(const Tree& tree, int node) const {
    std::string looks = absl::StrCat(node, ":", nodes_[node].synced_bytes.size(), "(");
    for (const std::string& name : Names(tree, node)) {
      if (name == "trash" || name == "leases" || name == "claims" || name == "probes") continue;
      if (name == "staging" && !tree.contains({node, "overwrites"})) continue;
      absl::StrAppend(&looks, name, Looks(tree, tree.at({node, name})));
    }
    return looks + ")";
  }

  absl::Status Call(std::string_view call, std::string_view path) {
    return hook_ ? hook_(call, path) : absl::OkStatus();
  }

  int Find(std::string_view path) const {
    if (path.empty()) return 0;
    const auto found = live_.find(EntryOf(path));
    return found == live_.end() ? kNone : found->second;
  }

  Entry EntryOf(std::string_view path) const {
    return {Find(ParentOf(path)), std::string(path.substr(path.rfind('/') + 1))};
  }

  absl::Status Add(std::string_view call, std::string_view path, Node node) {
    TP_RETURN_IF_ERROR(Call(call, path));
    if (Find(ParentOf(path)) == kNone) return StorageError(ENOENT, call, path);
    if (Find(path) != kNone) return StorageError(EEXIST, call, path);
    nodes_.push_back(std::move(node));
    Record({{EntryOf(path), static_cast<int>(nodes_.size()) - 1}});
    return absl::OkStatus();
  }

  void Record(Change change) {
    Apply(change, live_);
    pending_.push_back(std::move(change));
  }

  // Adds the earlier changes to the same names.
  std::vector<bool> WithEarlier(std::vector<bool> chosen) const {
    for (size_t later = chosen.size(); later-- > 0;) {
      for (size_t earlier = 0; chosen[later] && earlier < later; ++earlier) {
        if (Overlap(pending_[earlier], pending_[later])) chosen[earlier] = true;
      }
    }
    return chosen;
  }

  void SyncEntries(int directory) {
    std::vector<bool> chosen;
    chosen.reserve(pending_.size());
    for (const Change& change : pending_) {
      chosen.push_back(std::ranges::any_of(
          change, [&](const auto& edit) { return edit.first.first == directory; }));
    }
    Persist(WithEarlier(std::move(chosen)));
  }

  void Persist(const std::vector<bool>& chosen) {
    std::vector<Change> all = std::exchange(pending_, {});
    for (size_t i = 0; i < all.size(); ++i) {
      chosen[i] ? Apply(all[i], durable_) : pending_.push_back(std::move(all[i]));
    }
  }

  std::recursive_mutex mutex_;
  Hook hook_;
  std::vector<Node> nodes_ = {{.is_folder = true}};
  Tree live_;
  Tree durable_;
  std::vector<Change> pending_;
  std::set<std::string> leased_;
  std::set<std::string> seen_;
};

}  // namespace

std::shared_ptr<MemoryStorage> MemoryStorage::Make() { return std::make_shared<Memory>(); }

}  // namespace tiepoint::testing
