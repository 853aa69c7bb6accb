// No name that is accepted leads out of its folder or into the private one.

#include "store/names.h"

#include <filesystem>

#include "client/run/target.h"
#include "rpc/wire.h"
#include "tests/fuzz/input.h"

namespace tiepoint::fuzz {
namespace {

void CheckStaysInside(std::string_view text) {
  const std::filesystem::path path = text;
  CHECK(path.is_relative() && path.has_filename() && path.lexically_normal().native() == text);
  CHECK_EQ(text.find('\0'), std::string_view::npos);
  for (const std::filesystem::path& component : path) CHECK(!component.native().starts_with('.'));
}

void Fuzz(std::string_view input) {
  if (Accepted(CheckFilePath(input))) CheckStaysInside(input);
  if (Accepted(CheckName("run", input))) {
    CheckStaysInside(input);
    CHECK(input != kLatest && input.find('/') == std::string_view::npos);
  }
  if (const auto address = Address::Parse(input); Accepted(address.status())) {
    CHECK_EQ(Address::Parse(address->ToString()).value().ToString(), address->ToString());
    Accepted(absl::UnavailableError(address->ToString()));
  }
  if (const auto target = Target::ParseRun(input); Accepted(target.status()) && target->daemon) {
    CheckStaysInside(target->run);
  }
}

}  // namespace
}  // namespace tiepoint::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tiepoint::fuzz::Fuzz(tiepoint::fuzz::AsText(data, size));
  return 0;
}
