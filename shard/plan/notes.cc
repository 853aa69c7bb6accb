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
  for (const auto& [key, value] : notes.metadata) {
    v1::ModelNotes::Entry& entry = *message.add_metadata();
    entry.set_key(key);
    entry.set_value(value);
  }
  return message;
}

absl::Status JoinNotes(const v1::ModelNotes& given, ModelNotes& notes) {
  notes.declares_float32 |= given.declares_float32();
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
