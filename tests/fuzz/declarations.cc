// What ranks declare. A plan that is accepted covers each byte once, with files that can be read.

#include <array>
#include <limits>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "shard/plan/merge_plan.h"
#include "shard/value/stored_values.h"
#include "shard/value/value_codec.h"
#include "shard/value/value_merge.h"
#include "store/format/file_plan.h"
#include "store/format/safetensors.h"
#include "store/names.h"
#include "tests/fuzz/input.h"
#include "tiepoint/v1/layout.pb.h"

namespace tiepoint::fuzz {
namespace {

// Makes well-formed messages of the input. Mutated bytes would seldom get past the parser.
class Maker {
 public:
  explicit Maker(std::string_view input) : rest_(input) {}

  std::string Layout() {
    v1::Layout layout;
    for (int parts = Below(3); parts > 0; --parts) {
      v1::PartLayout& part = *layout.add_parts();
      part.set_name(OneOf({"", "state", ".files", "ema", "..", "model.safetensors"}));
      part.set_file_stem(OneOf({"", "", "model", "a", "a/b"}));
      for (int tensors = Below(4); tensors > 0; --tensors) Tensor(*part.add_tensors());
      for (int ties = Below(3); ties > 0; --ties) {
        v1::TieLayout& tie = *part.add_ties();
        tie.set_claim(static_cast<v1::TieLayout::Claim>(Below(4)));
        for (int names = Below(4); names > 0; --names) tie.add_names(Name());
      }
    }
    return layout.SerializeAsString();
  }

  v1::Value Value(int depth = 0) {
    v1::Value value;
    value.set_kind(static_cast<v1::Value::Kind>(Below(11)));
    value.set_number(Number());
    value.set_text(OneOf({"", "a", "b", "\xff"}));
    for (int items = depth < 70 ? Below(4) : 0; items > 0; --items) {
      *value.add_items() = Value(depth + 1);
    }
    for (int keys = Below(4); keys > 0; --keys) {
      Below(2) == 0 ? value.add_keys()->set_number(Number()) : value.add_keys()->set_text(Name());
    }
    return value;
  }

  int Below(int limit) {
    if (rest_.empty()) return 0;
    const auto byte = static_cast<unsigned char>(rest_.front());
    rest_.remove_prefix(1);
    return byte % limit;
  }

 private:
  const char* OneOf(const std::vector<const char*>& choices) {
    return choices[Below(static_cast<int>(choices.size()))];
  }

  const char* Name() {
    return OneOf({"a", "b", "c", "a/b", "", "__metadata__", "tiepoint.json", "state", "ema", "../a",
                  "model.safetensors", "\n"});
  }

  int64_t Number() {
    constexpr std::array<int64_t, 6> kEdges = {-1,
                                               1 << 20,
                                               int64_t{1} << 32,
                                               int64_t{1} << 50,
                                               std::numeric_limits<int64_t>::min(),
                                               std::numeric_limits<int64_t>::max()};
    const int choice = Below(128);
    return choice < 122 ? choice % 5 : kEdges[choice - 122];
  }

  void Tensor(v1::TensorLayout& tensor) {
    tensor.set_name(Name());
    tensor.set_dtype(OneOf({"U8", "BF16", "F64", "F4", "F6_E2M3", "?"}));
    for (int axes = Below(4); axes > 0; --axes) tensor.add_shape(Number());
    tensor.set_box_count(Below(5));
    for (int box = 0; box < tensor.box_count(); ++box) {
      const bool whole = Below(2) == 0;
      for (int axis = 0; axis < tensor.shape_size(); ++axis) tensor.add_boxes(whole ? 0 : Number());
      for (const int64_t size : tensor.shape()) tensor.add_boxes(whole ? size : Number());
    }
    const int flags = Below(8);
    tensor.set_may_differ((flags & 1) != 0);
    if (flags == 2) tensor.set_drift(v1::TensorLayout::DRIFT_ALLOWED);
    tensor.set_store_copy((flags & 2) != 0);
    if ((flags & 4) != 0) tensor.set_same_memory_as(Below(4) - 1);
  }

  std::string_view rest_;
};

void CheckCover(const Grid& grid, const Cover& cover) {
  if (grid.bytes > 4096) return;
  std::vector<int> held(grid.bytes);
  cover.ForEachIn({0, grid.bytes}, [&](size_t, const Runs& runs) {
    runs.ForEach({0, runs.bytes()}, [&](int64_t address, int64_t length) {
      for (int64_t i = 0; i < length; ++i) ++held.at(address + i);
    });
  });
  CHECK_EQ(std::ranges::count(held, 1), grid.bytes);
}

void Plan(const std::vector<std::string_view>& layouts) {
  const absl::StatusOr<MergePlan> merge = MergePlan::Of(layouts);
  if (!Accepted(merge.status())) return;
  for (const MergedTensor& tensor : merge->tensors()) {
    CheckCover(tensor.grid, tensor.source);
    for (const Cover& copy : tensor.other_copies) CheckCover(tensor.grid, copy);
  }
  const absl::StatusOr<FilePlan> plan = FilePlan::Of(*merge, /*max_file_size=*/16);
  if (!Accepted(plan.status())) return;
  std::set<std::string> taken = plan->folders;
  taken.insert({std::string(kManifestFile), std::string(kTableFile)});
  for (const PlannedFile& file : plan->files) {
    CHECK_OK(CheckFilePath(file.path));
    CHECK(taken.insert(file.path).second) << file.path;
    if (!file.header.empty()) CHECK_OK(ReadSafetensorsHeader(MemoryFile(file.header, file.size)));
  }
}

void Merge(const std::vector<std::string_view>& values) {
  const auto merged = MergeValues(values, [](std::string_view name) { return name == "a"; });
  // What is committed must open.
  if (Accepted(merged.status())) CHECK_OK(StoredValues::Parse(merged->SerializeAsString()));
}

void Fuzz(std::string_view input) {
  Maker maker(input);
  const int mode = maker.Below(4);
  std::vector<std::string> ranks;
  if (mode < 2) {
    ranks.resize(1 + maker.Below(3));
    for (std::string& rank : ranks)
      rank = mode == 0 ? maker.Layout() : maker.Value().SerializeAsString();
  } else {
    ranks = absl::StrSplit(input.substr(1), kSeparator);
  }
  (mode % 2 == 0 ? Plan : Merge)({ranks.begin(), ranks.end()});
}

}  // namespace
}  // namespace tiepoint::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tiepoint::fuzz::Fuzz(tiepoint::fuzz::AsText(data, size));
  return 0;
}
