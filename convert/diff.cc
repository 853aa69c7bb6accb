#include <algorithm>
#include <cmath>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "base/status_macros.h"
#include "client/load/checkpoint_reader.h"
#include "convert/convert.h"
#include "convert/elements.h"
#include "shard/geometry/geometry.h"
#include "tiepoint/shard/state.h"

namespace tiepoint {
namespace {

using Name = std::pair<std::string_view, std::string_view>;

class Side {
 public:
  explicit Side(const Operand& operand) : checkpoint_(std::get_if<Checkpoint>(&operand)) {
    for (const TensorInfo& tensor :
         is_checkpoint() ? checkpoint_->tensors() : std::get<ModelFolder>(operand).tensors) {
      tensors_[{tensor.part, tensor.name}] = &tensor;
      ties_[{tensor.part, tensor.kept_name}].emplace_back(tensor.part, tensor.name);
      has_state_ |= tensor.part == kStatePart;
      if (metadata_.contains(tensor.part)) continue;
      if (is_checkpoint()) {
        metadata_[tensor.part] = &checkpoint_->notes(tensor.part).metadata;
      } else if (const auto& all = std::get<ModelFolder>(operand).metadata;
                 all.contains(tensor.part)) {
        metadata_[tensor.part] = &all.at(tensor.part);
      }
    }
  }

  bool is_checkpoint() const { return checkpoint_ != nullptr; }
  bool may_have_state() const { return has_state_ || is_checkpoint(); }
  const std::map<Name, const TensorInfo*>& tensors() const { return tensors_; }
  // Of each model that has tensors.
  const std::map<std::string, const Metadata*>& metadata() const { return metadata_; }

  const TensorInfo* Find(const Name& name) const {
    const auto found = tensors_.find(name);
    return found == tensors_.end() ? nullptr : found->second;
  }

  bool SharesTieWith(const TensorInfo& tensor, const Side& other) const {
    return std::ranges::any_of(ties_.at({tensor.part, tensor.kept_name}),
                               [&](const Name& name) { return other.Find(name) != nullptr; });
  }

  // Valid until the next call.
  absl::StatusOr<const std::byte*> Read(const TensorInfo& tensor, FlatRange range) {
    const auto size = static_cast<size_t>(BytesOf(tensor.dtype, range.end - range.begin));
    if (buffer_.size() < size) buffer_.resize(size);
    const Stretch stretch{&tensor, range, buffer_.data()};
    TP_RETURN_IF_ERROR(is_checkpoint()
                           ? ReadStretches(*checkpoint_, {&stretch, 1})
                           : ModelFolder::Read(tensor, BytesOf(tensor.dtype, range.begin),
                                               {buffer_.data(), size}));
    return buffer_.data();
  }

 private:
  const Checkpoint* checkpoint_;
  std::map<Name, const TensorInfo*> tensors_;
  std::map<Name, std::vector<Name>> ties_;  // by the kept name
  std::map<std::string, const Metadata*> metadata_;
  bool has_state_ = false;
  std::vector<std::byte> buffer_;
};

int64_t CountCommon(const Side& one, const Side& other) {
  return std::ranges::count_if(one.tensors(), [&](const auto& named) {
    const TensorInfo* found = other.Find(named.first);
    return found != nullptr && found->shape == named.second->shape;
  });
}

// `operand` under the names in its files, if those suit `other` better than the names in memory.
absl::StatusOr<std::optional<Operand>> AsPublished(const Operand& operand, const Operand& other) {
  const auto* checkpoint = std::get_if<Checkpoint>(&operand);
  if (checkpoint == nullptr || !CheckpointReader::Of(*checkpoint).stored().has_assemblies())
    return std::nullopt;
  TP_ASSIGN_OR_RETURN(Operand published, CheckpointReader::Of(*checkpoint).WithAssemblies({}));
  const Side side(other);
  const int64_t gain = CountCommon(Side(published), side) - CountCommon(Side(operand), side);
  // A rule may change nothing but the order of rows, and a plain folder is most likely published.
  if (gain < 0 || (gain == 0 && side.is_checkpoint())) return std::nullopt;
  return std::optional(std::move(published));
}

std::vector<MetadataDifference> CompareMetadata(const Side& left, const Side& right) {
  std::vector<MetadataDifference> differences;
  for (const auto& [part, of_left] : left.metadata()) {
    const auto of_right = right.metadata().find(part);
    if (of_right == right.metadata().end()) continue;
    std::map<std::string_view, MetadataDifference> by_key;
    for (const auto& [key, value] : *of_left) by_key[key].first = value;
    for (const auto& [key, value] : *of_right->second) by_key[key].second = value;
    for (auto& [key, one] : by_key) {
      // safetensors' save_model notes there the aliases that it has left out.
      const bool is_alias = left.Find({part, key}) != nullptr || right.Find({part, key}) != nullptr;
      const bool is_default =
          key == "format" && one.first.value_or("pt") == one.second.value_or("pt");
      if (one.first == one.second || is_alias || is_default) continue;
      differences.push_back({part, std::string(key), std::move(one.first), std::move(one.second)});
    }
  }
  return differences;
}

bool AreComparable(const TensorInfo& a, const TensorInfo& b) {
  return a.shape == b.shape &&
         (a.dtype == b.dtype || std::min(BitWidth(a.dtype), BitWidth(b.dtype)) >= 8);
}

// Sums up the differences between two tensors, a stretch at a time.
class Tally {
 public:
  Tally(DType first, DType second) : first_(first), second_(second) {}

  void Add(const std::byte* a, const std::byte* b, int64_t elements) {
    const int64_t a_size = std::max(BitWidth(first_) / 8, 1);
    const int64_t b_size = std::max(BitWidth(second_) / 8, 1);
    const int64_t count = BytesOf(first_, elements) / a_size;
    compared_ += count;
    if (first_ == second_ && std::memcmp(a, b, count * a_size) == 0) return;
    for (int64_t i = 0; i < count; ++i, a += a_size, b += b_size) {
      if (first_ == second_ && std::equal(a, a + a_size, b)) continue;
      const std::complex<long double> x = ValueOf(first_, a);
      const std::complex<long double> y = ValueOf(second_, b);
      if (first_ != second_ && (x == y || (std::isnan(x.real()) && std::isnan(y.real())))) continue;
      const std::complex<long double> gap = x - y;
      const auto size = static_cast<double>(gap.imag() == 0 ? std::abs(gap.real()) : std::abs(gap));
      ++differing_;
      sum_ += size;
      // A NaN stays, so that it is seen.
      if (std::isnan(size) || size > largest_) largest_ = size;
    }
  }

  void Report(Difference& difference) const {
    difference.differing = differing_;
    difference.compared = compared_;
    if (BitWidth(first_) < 8 || compared_ == 0) return;
    difference.largest = largest_;
    difference.mean = sum_ / static_cast<double>(compared_);
  }

 private:
  DType first_;
  DType second_;
  int64_t compared_ = 0;
  int64_t differing_ = 0;
  double largest_ = 0;
  double sum_ = 0;
};

}  // namespace

absl::StatusOr<Comparison> Diff(const Operand& first, const Operand& second,
                                const Progress& progress, const NameFilter& only) {
  TP_ASSIGN_OR_RETURN(const auto first_published, AsPublished(first, second));
  TP_ASSIGN_OR_RETURN(const auto second_published, AsPublished(second, first));
  Side left(first_published ? *first_published : first);
  Side right(second_published ? *second_published : second);
  std::set<Name> names;
  for (const Side* side : {&left, &right}) {
    for (const auto& [name, tensor] : side->tensors()) {
      if (!only || only(std::string(name.first), std::string(name.second))) names.insert(name);
    }
  }
  Comparison result{.metadata = CompareMetadata(left, right)};
  std::vector<Difference> suspects;
  int64_t total = 0;
  for (const Name& name : names) {
    if (name.first == kStatePart && !(left.may_have_state() && right.may_have_state())) continue;
    const TensorInfo* a = left.Find(name);
    const TensorInfo* b = right.Find(name);
    if (b == nullptr) {
      if (!left.SharesTieWith(*a, right)) suspects.push_back({.first = *a});
    } else if (a == nullptr) {
      if (!right.SharesTieWith(*b, left)) suspects.push_back({.second = *b});
    } else if (left.is_checkpoint() && right.is_checkpoint() && a->dtype == b->dtype &&
               a->shape == b->shape && a->checksum == b->checksum) {
      ++result.same;
    } else {
      suspects.push_back({*a, *b});
      if (AreComparable(*a, *b)) total += a->size;
    }
  }

  int64_t done = 0;
  for (Difference& suspect : suspects) {
    if (suspect.first && suspect.second && AreComparable(*suspect.first, *suspect.second)) {
      const TensorInfo& a = *suspect.first;
      const TensorInfo& b = *suspect.second;
      Tally tally(a.dtype, b.dtype);
      for (int64_t at = 0, end = Volume(a.shape); at < end; at += kElementsAtOnce) {
        TP_RETURN_IF_ERROR(progress(done, total));
        const FlatRange range{at, std::min(at + kElementsAtOnce, end)};
        TP_ASSIGN_OR_RETURN(const std::byte* a_bytes, left.Read(a, range));
        TP_ASSIGN_OR_RETURN(const std::byte* b_bytes, right.Read(b, range));
        tally.Add(a_bytes, b_bytes, range.end - at);
        done += BytesOf(a.dtype, range.end - at);
      }
      tally.Report(suspect);
      if (a.dtype == b.dtype && suspect.differing == 0) {
        ++result.same;
        continue;
      }
    }
    result.differences.push_back(std::move(suspect));
  }
  return result;
}

}  // namespace tiepoint
