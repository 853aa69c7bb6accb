#include "shard/plan/notes.h"

#include <algorithm>
#include <cstdint>
#include <iterator>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "shard/limits.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {

v1::ModelNotes ToProto(const ModelNotes& notes) {
  v1::ModelNotes message;
  message.set_declares_float32(notes.declares_float32);
  const auto set = [](v1::ModelNotes::Entry& entry, const Metadata::value_type& pair) {
    entry.set_key(pair.first);
    entry.set_value(pair.second);
  };
  for (const auto& pair : notes.metadata) set(*message.add_metadata(), pair);
  for (const auto& pair : notes.modules) set(*message.add_modules(), pair);
  return message;
}

absl::Status JoinNotes(const v1::ModelNotes& given, ModelNotes& notes) {
  notes.declares_float32 |= given.declares_float32();
  for (const v1::ModelNotes::Entry& entry : given.modules())
    notes.modules.try_emplace(entry.key(), entry.value());
  if (given.metadata().empty()) return absl::OkStatus();
  for (const v1::ModelNotes::Entry& entry : given.metadata()) {
    if (notes.metadata.try_emplace(entry.key(), entry.value()).first->second != entry.value())
      return MismatchError(absl::StrCat("the ranks differ in the metadata ", Quote(entry.key())));
  }
  int64_t bytes = 0;
  for (const auto& [key, value] : notes.metadata) bytes += std::ssize(key) + std::ssize(value);
  if (bytes <= kMaxMetadataBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("the metadata takes ", FormatBytes(bytes),
                                                   ", more than the limit of ",
                                                   FormatBytes(kMaxMetadataBytes)));
}

Tensor::NeedsFloat32 FromProto(v1::NeedsFloat32 level) {
  return static_cast<Tensor::NeedsFloat32>(std::clamp<int>(level, 0, v1::NEEDS_FLOAT32_ALWAYS));
}

}  // namespace tiepoint
