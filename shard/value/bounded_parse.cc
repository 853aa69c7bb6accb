#include "shard/value/bounded_parse.h"

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"
#include "shard/limits.h"

namespace tiepoint {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;

// The cost of an item in the budget. One number in a repeated field costs a sixteenth of that.
constexpr int64_t kItem = 16;

// False if the bytes are malformed or `budget` runs out.
bool Count(CodedInputStream& in, const Descriptor& type, int64_t& budget) {
  while (const uint32_t tag = in.ReadTag()) {
    const FieldDescriptor* field = type.FindFieldByNumber(WireFormatLite::GetTagFieldNumber(tag));
    const auto wire_type = WireFormatLite::GetTagWireType(tag);
    if (field == nullptr || wire_type != WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
      if (field == nullptr || field->is_repeated()) budget -= field == nullptr ? kItem : 1;
      if (wire_type == WireFormatLite::WIRETYPE_START_GROUP || !WireFormatLite::SkipField(&in, tag))
        return false;
    } else if (int length = 0; !in.ReadVarintSizeAsInt(&length)) {
      return false;
    } else if (field->message_type() != nullptr) {
      budget -= kItem;
      const auto [limit, depth_left] = in.IncrementRecursionDepthAndPushLimit(length);
      if (depth_left < 0 || !Count(in, *field->message_type(), budget)) return false;
      in.DecrementRecursionDepthAndPopLimit(limit);
    } else {
      if (field->is_repeated()) budget -= field->is_packable() ? length : kItem;
      if (!in.Skip(length)) return false;
    }
    if (budget < 0) return false;
  }
  return true;
}

}  // namespace

absl::Status ParseDeclared(std::string_view bytes, google::protobuf::Message& message) {
  int64_t budget = kMaxDeclarationItems * kItem;
  CodedInputStream in(reinterpret_cast<const uint8_t*>(bytes.data()),
                      static_cast<int>(bytes.size()));
  // An item takes two bytes at least.
  const bool fits =
      std::ssize(bytes) <= 2 * kMaxDeclarationItems || Count(in, *message.GetDescriptor(), budget);
  if (budget < 0) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "it has more tensors, tied names or values than the limit of ", kMaxDeclarationItems));
  }
  if (fits && message.ParseFromString(bytes)) return absl::OkStatus();
  return absl::InvalidArgumentError("it is malformed");
}

}  // namespace tiepoint
