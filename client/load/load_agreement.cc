#include "client/load/load_agreement.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "shard/describe.h"
#include "shard/value/value_codec.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

// The flags of one per-rank value, as offsets from that value's first flag.
constexpr size_t kAsked = 0;
constexpr size_t kMustNotResize = 1;
constexpr size_t kNewKey = 2;
constexpr size_t kFirstSavedKey = 3;

bool IsSet(std::string_view flags, size_t flag) { return (flags[flag / 8] >> (flag % 8) & 1) != 0; }

}  // namespace

LoadAgreement::LoadAgreement(const TensorSource& source, const Value& destination_values)
    : source_(source),
      saved_(source.values().per_rank()),
      given_(FindPerRankValues(destination_values)),
      strict_flag_(source.table().size()),
      ring_flag_(strict_flag_ + 1),
      count_(ring_flag_ + 1) {
  part_flags_[std::string(kModelPart)] = count_++;
  for (const std::string& part : source.info().parts) part_flags_[part] = count_++;
  for (const auto& [path, value] : saved_) {
    per_rank_flags_[path] = count_;
    count_ += kFirstSavedKey + value.extents.size();
  }
}

std::string LoadAgreement::OwnFlags(const Match& match, bool strict, bool wants_ring) const {
  std::string flags((count_ + 7) / 8, '\0');
  const auto set = [&](size_t flag, bool on) {
    if (on) flags[flag / 8] = static_cast<char>(flags[flag / 8] | (1 << (flag % 8)));
  };
  for (size_t entry = 0; entry < match.wanted.size(); ++entry) set(entry, match.wanted[entry]);
  set(strict_flag_, strict);
  set(ring_flag_, wants_ring);
  for (const auto& [part, flag] : part_flags_) set(flag, match.parts_given.contains(part));
  for (const auto& [path, given] : given_) {
    if (!saved_.contains(path)) continue;
    const size_t first = per_rank_flags_.at(path);
    const Value::Entries& saved = saved_.at(path).keys.entries();
    const auto own = std::ranges::find(saved, given->entries().front().first,
                                       &Value::Entries::value_type::first);
    set(first + kAsked, true);
    set(first + kMustNotResize, given->on_resize() == Value::OnResize::kError);
    set(own == saved.end() ? first + kNewKey : first + kFirstSavedKey + (own - saved.begin()),
        true);
  }
  return flags;
}

absl::Status LoadAgreement::Conclude(std::string_view flags, Loaded& loaded) const {
  if (flags.size() != (count_ + 7) / 8) return absl::InternalError("the flags came back resized");
  const auto is_set = [&](size_t flag) { return IsSet(flags, flag); };

  for (int i = 0; i < std::ssize(source_.table()); ++i) {
    const TableEntry& entry = source_.table()[i];
    if (entry.kept != i || is_set(i)) continue;
    const auto part = part_flags_.find(entry.part);
    if (part == part_flags_.end()) {
      loaded.unused_state.push_back(entry.name);
    } else if (is_set(part->second)) {
      loaded.unexpected.push_back({entry.part, entry.name});
    }
  }
  if (is_set(strict_flag_) && !loaded.unexpected.empty()) {
    return LayoutError(absl::StrCat(source_.label(), " has ", FormatTensorNames(loaded.unexpected),
                                    ", which no rank wants; turn strict off to load the rest"));
  }

  for (const auto& [path, first] : per_rank_flags_) {
    const size_t keys = saved_.at(path).extents.size();
    bool same_keys = !is_set(first + kNewKey);
    for (size_t key = 0; key < keys; ++key) same_keys &= is_set(first + kFirstSavedKey + key);
    if (same_keys || !is_set(first + kAsked)) continue;
    if (is_set(first + kMustNotResize)) {
      return LayoutError(absl::StrCat("the PerRank value at ", FormatPath(path),
                                      " was saved under ", keys,
                                      " keys, and the ranks now give other ones; to go on with the "
                                      "given values, set on_resize to keep"));
    }
    if (given_.contains(path)) loaded.resized.push_back(path);
  }
  return absl::OkStatus();
}

bool LoadAgreement::WantsRing(std::string_view flags) const { return IsSet(flags, ring_flag_); }

absl::StatusOr<Value> LoadAgreement::ReadValues(const std::vector<Value::Path>& resized,
                                                const WaitOptions& wait) const {
  std::map<Value::Path, Value> own;
  for (const auto& [path, given] : given_) {
    if (!saved_.contains(path)) continue;
    auto [key, value] = given->entries().front();
    if (std::ranges::count(resized, path) == 0) {
      TP_ASSIGN_OR_RETURN(value, source_.ReadPerRank(path, key, wait));
    }
    own[path] = Value::PerRank(std::move(key), std::move(value), given->on_resize())
                    .WithTag(saved_.at(path).keys.tag());
  }
  return ValueCodec::Replace(source_.values().root(), std::move(own));
}

}  // namespace tiepoint
