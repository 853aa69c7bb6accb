#include "store/names.h"

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "shard/geometry/checksum.h"

namespace tiepoint {
namespace {

// What is wrong with a path component, or nothing.
std::string_view FaultOf(std::string_view name) {
  if (name.empty()) return "is empty";
  if (name.size() > 255) return "is longer than 255 bytes";
  if (name.find('/') != std::string_view::npos) return "contains '/'";
  if (name.front() == '.') return "starts with a dot";
  if (!IsUtf8(name)) return "is not UTF-8";
  if (std::ranges::any_of(name, absl::ascii_iscntrl)) return "contains a control character";
  return {};
}

constexpr std::string_view kNumbered = "-commit-";
constexpr std::string_view kRescued = "-rescued";

// Leaves room for an ending, and cuts no character in two.
std::string_view StemOf(std::string_view name, size_t longest) {
  if (name.size() <= longest) return name;
  for (name = name.substr(0, longest); name.size() > longest - 4 && !IsUtf8(name);)
    name.remove_suffix(1);
  return name;
}

}  // namespace

absl::Status CheckName(std::string_view what, std::string_view name) {
  const std::string_view fault = name == kLatest ? "is reserved" : FaultOf(name);
  if (fault.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the ", what, " name ", Quote(name), " ", fault));
}

absl::Status CheckFilePath(std::string_view path) {
  constexpr size_t kLongest = 1024;
  if (path.size() > kLongest) {
    return absl::InvalidArgumentError(
        absl::StrCat("the file path ", Quote(path), " is longer than ", kLongest, " bytes"));
  }
  for (const std::string_view component : absl::StrSplit(path, '/')) {
    if (const std::string_view fault = FaultOf(component); !fault.empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat("the file path ", Quote(path), " has a component that ", fault));
    }
  }
  return absl::OkStatus();
}

std::string TensorFileName(std::string_view stem, int number, int count) {
  if (count == 1) return absl::StrCat(stem, ".safetensors");
  return absl::StrFormat("%s-%05d-of-%05d.safetensors", stem, number, count);
}

std::string StemOfTensorFile(std::string_view path) {
  const std::string name = std::filesystem::path(path).stem();
  constexpr size_t kNumbers = std::string_view("-00001-of-00002").size();
  const bool is_numbered = name.size() > kNumbers && name.substr(name.size() - 9, 4) == "-of-";
  return is_numbered ? name.substr(0, name.size() - kNumbers) : name;
}

std::string IndexFileName(std::string_view stem) {
  return absl::StrCat(stem, ".safetensors.index.json");
}

bool LooksLikeTensorFile(std::string_view stem, std::string_view name) {
  return name == TensorFileName(stem, 1, 1) || name == IndexFileName(stem) ||
         (name.starts_with(absl::StrCat(stem, "-")) && name.ends_with(".safetensors"));
}

std::string DisplacedName(std::string_view name, int number) {
  return absl::StrCat(StemOf(name, 230), ".replaced", number == 1 ? "" : absl::StrCat("-", number));
}

std::string NumberedName(std::string_view name, int64_t number) {
  return absl::StrCat(StemOf(name, 220), kNumbered, number);
}

int64_t NumberIn(std::string_view numbered) {
  const size_t at = numbered.rfind(kNumbered);
  int64_t number = 0;
  return at != std::string_view::npos &&
                 absl::SimpleAtoi(numbered.substr(at + kNumbered.size()), &number)
             ? number
             : 0;
}

std::string RescuedName(std::string_view name, int number) {
  return absl::StrCat(StemOf(name, 230), kRescued, number == 1 ? "" : absl::StrCat("-", number));
}

bool IsPrefixAndNumber(std::string_view prefix, std::string_view name) {
  if (!absl::ConsumePrefix(&name, prefix)) return false;
  name = name.substr(0, name.find(kRescued));
  return !name.empty() && std::ranges::all_of(name, absl::ascii_isdigit);
}

std::string FingerprintOf(std::string_view id) { return FormatChecksum(Checksum(id)); }

}  // namespace tiepoint
