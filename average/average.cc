#include "average/average.h"

#include <sys/stat.h>

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "average/mean_source.h"
#include "average/terms.h"
#include "base/retry_scope.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/load/checkpoint_reader.h"
#include "client/run/run_backend.h"
#include "convert/elements.h"
#include "convert/save_alone.h"
#include "shard/value/value_codec.h"
#include "store/catalogue/catalogue.h"
#include "store/catalogue/line.h"
#include "store/format/model_state.h"
#include "store/names.h"
#include "tiepoint/client/run_client.h"

namespace tiepoint {
namespace {

// The result then does not depend on the order in which a shell has listed them.
absl::Status SortOldestFirst(std::vector<Checkpoint>& sources) {
  std::ranges::sort(sources, {}, [](const Checkpoint& one) {
    return std::tie(one.info().step, one.info().time, one.info().id);
  });
  const auto twice = std::ranges::adjacent_find(
      sources, {}, [](const Checkpoint& one) -> auto& { return one.info().id; });
  if (twice == sources.end()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("cannot average: ", Quote(twice->info().path), " is given twice"));
}

// Adds the tensors under their stored names. Returns how many bytes they take to read.
int64_t AddTensors(const StoredCheckpoint& newest, const Terms& terms, MeanSource& means,
                   State& state) {
  int64_t to_read = 0;
  std::map<int, Memory> by_tie;
  for (const Terms::Tensor& one : terms.tensors) {
    const TableEntry& entry = *one.newest;
    const TableEntry& kept = newest.stored_table()[entry.kept];
    const bool is_alias = &entry != &kept && entry.part != kStatePart;
    Memory& memory = by_tie[entry.kept];
    if (memory.indirect == nullptr || entry.part == kStatePart) memory = means.MemoryOf(one);
    Tensor tensor = Tensor::Whole(entry.dtype, entry.shape, memory);
    tensor.needs_float32 = entry.needs_float32;
    tensor.store_copy = is_alias && (entry.file != kept.file || entry.bytes != kept.bytes);
    if (!is_alias || tensor.store_copy)
      to_read += entry.bytes.size() * std::max<int64_t>(std::ssize(one.summed), 1);
    StateDict& dict = PartOf(state, entry.part);
    dict.Add(entry.name, std::move(tensor));
    if (is_alias) dict.ties.push_back({{kept.name, entry.name}});
    const std::string& file = newest.manifest().files(entry.file).path();
    if (file.starts_with("state/") || !dict.file_stem.empty()) continue;
    dict.file_stem = StemOfTensorFile(file);
    dict.notes = newest.notes(entry.part);
  }
  return to_read;
}

// Where the ranks' values differed, the lowest rank's count, as for tensors.
absl::StatusOr<Value> ModelValues(const Checkpoint& newest) {
  TP_ASSIGN_OR_RETURN(const v1::Value stored,
                      ModelValuesOf(*CheckpointReader::Of(newest).stored().values()));
  TP_ASSIGN_OR_RETURN(const auto values, StoredValues::Parse(stored.SerializeAsString()));
  std::map<Value::Path, Value> lowest;
  for (const auto& [path, one] : values->per_rank()) {
    const Value::Entries& keys = one.keys.entries();
    if (keys.empty()) continue;
    const auto key = std::ranges::min_element(keys, {}, &Value::Entries::value_type::first);
    TP_ASSIGN_OR_RETURN(lowest[path], newest.ReadPerRank(path, key->first));
  }
  return ValueCodec::Replace(values->root(), std::move(lowest));
}

absl::Status AttachFiles(const Checkpoint& newest, State& state) {
  const StoredCheckpoint& stored = CheckpointReader::Of(newest).stored();
  std::set<int> with_tensors;
  for (const TableEntry& entry : stored.stored_table()) with_tensors.insert(entry.file);
  for (int number = 0; const v1::StoredFile& file : stored.manifest().files()) {
    if (with_tensors.contains(number++) || !IsAttached(file)) continue;
    TP_ASSIGN_OR_RETURN(state.files[file.path()], newest.ReadFile(file.path()));
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Average> Describe(std::span<const Checkpoint> sources) {
  v1::Average average;
  for (const Checkpoint& source : sources) {
    v1::Averaged& one = *average.add_sources();
    one.set_name(source.info().name);
    one.set_id(source.info().id);
    if (const std::optional<int64_t> step = source.info().step) one.set_step(*step);
  }
  const StoredCheckpoint& newest = CheckpointReader::Of(sources.back()).stored();
  for (const v1::TieGroup& tie : newest.manifest().ties()) {
    if (tie.part() != kStatePart) *average.add_ties() = tie;
  }
  TP_ASSIGN_OR_RETURN(const std::string bytes,
                      sources.back().ReadFile(SideFileOf(newest.manifest(), kTableFile)));
  v1::TensorTable table;
  if (!table.ParseFromString(bytes)) return absl::DataLossError("the table cannot be parsed");
  v1::TensorTable assemblies;
  for (const v1::Assembly& one : table.assemblies()) {
    if (one.part() != kStatePart) *assemblies.add_assemblies() = one;
  }
  average.set_assemblies(assemblies.SerializeAsString());
  return average;
}

// The permission bits to withhold, so that nobody may read the average who may not read all of it.
uint32_t MaskFor(const v1::ListFilesResponse& source) {
  uint32_t mask = 0;
  for (const auto& [path, bits] : source.withheld()) {
    if ((bits & S_IRGRP) != 0) mask |= S_IRWXG;
    if ((bits & S_IROTH) != 0) mask |= S_IRWXO;
  }
  return mask;
}

// Any other checkpoint may be the one that a job would resume from, or one of the sources.
absl::Status CheckReplacesOnlyAnAverage(const std::string& target, const std::string& name,
                                        const ConnectOptions& connect) {
  TP_ASSIGN_OR_RETURN(const auto backend, MakeBackend(target, connect));
  const RetryScope retries({.timeout = connect.timeout});
  const absl::StatusOr<v1::Checkpoint> there = backend->Get(name, /*with_state=*/false);
  if (absl::IsNotFound(there.status())) return absl::OkStatus();
  TP_RETURN_IF_ERROR(there.status());
  if (!there->manifest().averaged().empty()) return absl::OkStatus();
  return absl::AlreadyExistsError(
      absl::StrCat(Quote(there->path()), " is not an average, so an average may not overwrite it"));
}

void WarnOfWhatIsNotAveraged(const Terms& terms, const Info& newest,
                             const v1::ListFilesResponse& files, const WarningSink& warn) {
  if (!terms.taken_from_newest.empty()) {
    warn("counters", absl::StrCat("took ", FormatList(terms.taken_from_newest), " from ",
                                  Quote(newest.name), ", as such values have no mean"));
  }
  std::vector<std::string> added;
  for (const auto& file : files.added()) added.push_back(Quote(file.path()));
  if (added.empty()) return;
  warn("added", absl::StrCat("left out ", FormatList(added), ", which somebody has put into ",
                             Quote(newest.path), "; copy what the average needs"));
}

}  // namespace

absl::Status CheckAveragedCount(int64_t count) {
  if (count >= 1 && count <= kMaxAveraged) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("an average takes from 1 to ", kMaxAveraged, " checkpoints, not ", count));
}

absl::StatusOr<std::vector<Checkpoint>> OpenLastSound(const std::string& run, int count,
                                                      const ConnectOptions& connect) {
  TP_RETURN_IF_ERROR(CheckAveragedCount(count));
  TP_ASSIGN_OR_RETURN(const auto backend, MakeBackend(run, connect));
  const RetryScope retries({.timeout = connect.timeout});
  TP_ASSIGN_OR_RETURN(RunListing listing, backend->List(/*checks_files=*/false));
  // A checkpoint whose manifest cannot be read might be among the last.
  for (const auto& one : listing.checkpoints) TP_RETURN_IF_ERROR(DamageOf(one->summary));
  Listing& sound = listing.checkpoints;
  std::erase_if(sound,
                [](const auto& one) { return !one->summary.on_line() || !IsSound(one->summary); });
  // Such as "step-9" and "last", whose weights would count twice. The later one stays.
  const auto are_of_one_step = [](const auto& a, const auto& b) {
    const v1::Manifest &one = a->manifest(), &other = b->manifest();
    return IsSameCommit(one, other) ||
           (one.has_step() && other.has_step() && one.step() == other.step());
  };
  sound.erase(sound.begin(), std::unique(sound.rbegin(), sound.rend(), are_of_one_step).base());
  if (std::ssize(sound) < count) {
    return absl::NotFoundError(absl::StrCat("cannot average the last ", count, " checkpoints of ",
                                            Quote(run), ": it has ", sound.size(), " sound ones"));
  }
  std::vector<Checkpoint> opened;
  for (const auto& one : std::span(sound).last(count)) {
    TP_ASSIGN_OR_RETURN(Checkpoint checkpoint,
                        RunClient(backend).Open({one->summary.name(), one->manifest().id()}));
    opened.push_back(std::move(checkpoint));
  }
  return opened;
}

absl::StatusOr<Info> Average(std::vector<Checkpoint> sources, const std::string& target,
                             const std::string& name, const ConnectOptions& connect, bool overwrite,
                             const Progress& progress) {
  TP_RETURN_IF_ERROR(CheckAveragedCount(std::ssize(sources)));
  TP_RETURN_IF_ERROR(SortOldestFirst(sources));
  TP_ASSIGN_OR_RETURN(const Terms terms, Terms::Of(sources));
  const Checkpoint& newest = sources.back();
  if (terms.tensors.empty())
    return absl::NotFoundError(absl::StrCat(Quote(newest.info().path), " has no model to average"));

  if (overwrite) TP_RETURN_IF_ERROR(CheckReplacesOnlyAnAverage(target, name, connect));

  MeanSource means(sources);
  State state;
  const int64_t to_read = AddTensors(CheckpointReader::Of(newest).stored(), terms, means, state);
  TP_ASSIGN_OR_RETURN(state.values, ModelValues(newest));
  TP_RETURN_IF_ERROR(AttachFiles(newest, state));
  TP_ASSIGN_OR_RETURN(
      PreparedSave save,
      PreparedSave::Of(name, state, {.step = newest.info().step, .overwrite = overwrite}, {}));
  TP_ASSIGN_OR_RETURN(*save.request.mutable_average(), Describe(sources));
  v1::ListFilesResponse files;
  for (const Checkpoint& source : sources) {
    TP_ASSIGN_OR_RETURN(files, CheckpointReader::Of(source).ListFiles());
    save.request.set_umask(save.request.umask() | MaskFor(files));
  }
  TP_ASSIGN_OR_RETURN(Info info, SaveAlone(target, connect, save, to_read,
                                           [&] { return progress(means.bytes_read(), to_read); }));
  WarnOfWhatIsNotAveraged(terms, newest.info(), files, OncePerTopic(connect.on_warning));
  return info;
}

}  // namespace tiepoint
