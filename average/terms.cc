#include "average/terms.h"

#include <algorithm>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/load/checkpoint_reader.h"
#include "convert/elements.h"
#include "shard/describe.h"
#include "store/format/model_state.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

const StoredCheckpoint& StoredOf(const Checkpoint& one) {
  return CheckpointReader::Of(one).stored();
}

const TableEntry* Find(const NameTable& table, const TableEntry& like) {
  const int position = FindName(table, like.part, like.name);
  return position < 0 ? nullptr : &table[position];
}

bool IsModuleState(const TableEntry& entry) {
  return entry.part == kStatePart && entry.name.starts_with(kModuleStatePrefix);
}

// A save with a dtype keeps such an original only beside training state.
bool IsOriginalOfCast(const StoredCheckpoint& stored, const TableEntry& entry) {
  std::string_view path = entry.name;
  if (entry.part != kStatePart || !absl::ConsumePrefix(&path, kModelTensorPrefix)) return false;
  const std::pair<std::string_view, std::string_view> words =
      absl::StrSplit(path, absl::MaxSplits('/', 1));
  return stored.Find(words.first == "#model" ? kModelPart : words.first, words.second) >= 0;
}

// Whether all sources must have it.
bool IsRequired(const StoredCheckpoint& stored, const TableEntry& entry) {
  return BelongsToModel(entry.part, entry.name) && !IsModuleState(entry) &&
         !IsOriginalOfCast(stored, entry);
}

// For each entry, the others in its tie.
class Ties {
 public:
  explicit Ties(const NameTable& table) {
    for (const TableEntry& entry : table) names_[entry.kept].push_back(entry.name);
  }

  std::string Describe(const TableEntry& entry) const {
    std::vector<std::string> others;
    for (const std::string_view name : Of(entry)) {
      if (name != entry.name) others.push_back(Quote(name));
    }
    return others.empty() ? "not tied" : "tied to " + FormatList(others);
  }
  const std::vector<std::string_view>& Of(const TableEntry& entry) const {
    return names_.at(entry.kept);
  }

 private:
  std::map<int, std::vector<std::string_view>> names_;
};

std::string KindOf(const TableEntry* entry) {
  return entry == nullptr ? "absent"
                          : absl::StrCat(DTypeName(entry->dtype), " ", FormatShape(entry->shape));
}

// Compares the names that loads offer, or those in the files.
absl::Status CheckAlike(const Checkpoint& first, const Checkpoint& second, bool in_files) {
  const NameTable& a = in_files ? StoredOf(first).stored_table() : StoredOf(first).table();
  const NameTable& b = in_files ? StoredOf(second).stored_table() : StoredOf(second).table();
  const auto refuse = [&](const TableEntry& entry, const std::string& in_a,
                          const std::string& in_b) {
    return LayoutError(absl::StrCat("cannot average: ", in_files ? "in their files, " : "",
                                    DescribeTensor(entry.part, entry.name), " is ", in_a, " in ",
                                    Quote(first.info().path), " and ", in_b, " in ",
                                    Quote(second.info().path)));
  };
  const Ties a_ties(a);
  const Ties b_ties(b);
  for (const TableEntry& entry : a) {
    if (!IsRequired(StoredOf(first), entry)) continue;
    const TableEntry* other = Find(b, entry);
    if (other == nullptr || other->dtype != entry.dtype || other->shape != entry.shape)
      return refuse(entry, KindOf(&entry), KindOf(other));
    if (entry.part != kStatePart && a_ties.Of(entry) != b_ties.Of(*other))
      return refuse(entry, a_ties.Describe(entry), b_ties.Describe(*other));
  }
  for (const TableEntry& entry : b) {
    if (IsRequired(StoredOf(second), entry) && Find(a, entry) == nullptr)
      return refuse(entry, KindOf(nullptr), KindOf(&entry));
  }
  return absl::OkStatus();
}

// Such as a batch norm's count of batches. Packed weights have narrower elements, or more axes.
bool IsCounterOrMask(const TableEntry& entry) {
  return entry.dtype == DType::kBool || (BitWidth(entry.dtype) >= 32 && entry.shape.size() < 2);
}

}  // namespace

absl::StatusOr<Terms> Terms::Of(std::span<const Checkpoint> sources) {
  for (const bool in_files : {false, true}) {
    for (const Checkpoint& other : sources.subspan(1))
      TP_RETURN_IF_ERROR(CheckAlike(sources.front(), other, in_files));
  }
  Terms terms;
  for (const TableEntry& entry : StoredOf(sources.back()).stored_table()) {
    if (!BelongsToModel(entry.part, entry.name)) continue;
    std::vector<const TableEntry*> each;
    for (const Checkpoint& source : sources) {
      const TableEntry* one = Find(StoredOf(source).stored_table(), entry);
      if (one != nullptr && one->dtype == entry.dtype && one->shape == entry.shape)
        each.push_back(one);
    }
    const bool is_in_all = each.size() == sources.size();
    if (!is_in_all && !IsModuleState(entry)) continue;
    Tensor& tensor = terms.tensors.emplace_back(&entry);
    const auto is_same = [&](const TableEntry* one) { return one->checksum == entry.checksum; };
    if (is_in_all && std::ranges::all_of(each, is_same)) continue;
    if (!IsModuleState(entry) && (IsPlainFloat(entry.dtype) || entry.dtype == DType::kC64)) {
      tensor.summed = std::move(each);
    } else if (IsModuleState(entry) || IsCounterOrMask(entry)) {
      terms.taken_from_newest.push_back(Quote(JoinPath(entry.part, entry.name)));
    } else {
      return LayoutError(absl::StrCat(
          "cannot average: ", DescribeTensor(entry.part, entry.name), " is ", KindOf(&entry),
          " and differs between the checkpoints, and the mean of quantized or integer values means "
          "nothing; average the weights before they are quantized"));
    }
  }
  return terms;
}

}  // namespace tiepoint
