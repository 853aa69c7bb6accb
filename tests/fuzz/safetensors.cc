// A header that is accepted tiles its file, and survives being written and read again.

#include "store/format/safetensors.h"

#include <cstring>
#include <string>

#include "tests/fuzz/input.h"

namespace tiepoint::fuzz {
namespace {

void Read(std::string_view bytes) {
  const auto header = ReadSafetensorsHeader(MemoryFile(bytes, std::ssize(bytes)));
  if (!Accepted(header.status())) return;
  int64_t data = 0;
  for (const SafetensorsEntry& entry : header->entries) {
    CHECK_EQ(entry.bytes.begin, std::exchange(data, entry.bytes.end));
  }
  CHECK_EQ(header->data_offset + data, std::ssize(bytes));

  const std::string written = EncodeSafetensorsHeader(header->entries);
  const auto again = ReadSafetensorsHeader(MemoryFile(written, std::ssize(written) + data));
  CHECK_OK(again);
  CHECK(again->entries == header->entries);
}

void Fuzz(std::string_view input) {
  Read(input);
  // Also with the length put right, which few mutations would leave it.
  const uint64_t length = input.rfind('}') + 1 - sizeof(uint64_t);
  if (length > input.size()) return;
  std::string mended(input);
  std::memcpy(mended.data(), &length, sizeof(length));
  Read(mended);
}

}  // namespace
}  // namespace tiepoint::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tiepoint::fuzz::Fuzz(tiepoint::fuzz::AsText(data, size));
  return 0;
}
