#include "store/format/manifest.h"

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "google/protobuf/json/json.h"
#include "shard/geometry/checksum.h"
#include "store/format/safetensors.h"
#include "store/names.h"

namespace tiepoint {
namespace {

namespace json = google::protobuf::json;

constexpr std::string_view kChecksumKey = R"("manifest_checksum": ")";
constexpr std::string_view kBlankChecksum = "0000000000000000";
constexpr int64_t kMaxManifestBytes = 32 << 20;
constexpr int64_t kMaxBlockSize = 64 << 20;
constexpr int64_t kMaxFileSize = int64_t{1} << 57;

// Blanks the checksum in the text and returns it; empty if there is none.
std::string TakeChecksum(std::string& text) {
  const size_t key = text.find(kChecksumKey);
  if (key == std::string::npos) return "";
  std::string checksum = text.substr(key + kChecksumKey.size(), kBlankChecksum.size());
  text.replace(key + kChecksumKey.size(), checksum.size(), kBlankChecksum);
  return checksum;
}

absl::Status CheckSupported(const v1::Manifest& manifest) {
  const auto lacks = [](std::string_view what) {
    return absl::UnimplementedError(absl::StrCat(
        kManifestFile, " needs ", what, ", which this release of Tiepoint lacks; upgrade it"));
  };
  if (manifest.format_version() > kFormatVersion) {
    return lacks(absl::StrCat("format version ", manifest.format_version()));
  }
  for (const std::string& feature : manifest.required_features()) {
    if (feature != kStrippedFeature) return lacks(absl::StrCat("the feature ", Quote(feature)));
  }
  if (manifest.checksum_algorithm() != kChecksumAlgorithm) {
    return lacks(absl::StrCat("the checksum ", Quote(manifest.checksum_algorithm())));
  }
  return absl::OkStatus();
}

absl::Status CheckSense(const v1::Manifest& manifest) {
  const auto invalid = [](std::string_view what) {
    return absl::DataLossError(absl::StrCat(kManifestFile, " has an invalid ", what));
  };
  if (manifest.format_version() < 1) return invalid("format_version");
  if (manifest.sequence() < 1 || manifest.sequence() > kMaxFileSize) return invalid("sequence");
  if (manifest.block_size() < kDirectAlignment || manifest.block_size() > kMaxBlockSize ||
      manifest.block_size() % kDirectAlignment != 0) {
    return invalid("block_size");
  }
  int64_t total = 0;
  for (const v1::StoredFile& file : manifest.files()) {
    uint64_t checksum = 0;
    if (!CheckFilePath(file.path()).ok() || file.size() < 0 || file.size() > kMaxFileSize - total ||
        !absl::SimpleHexAtoi(file.checksum(), &checksum)) {
      return invalid(absl::StrCat("entry for the file ", Quote(file.path())));
    }
    total += file.size();
  }
  for (const std::string& path : manifest.stripped().removed()) {
    if (!CheckFilePath(path).ok() || !path.starts_with("state/")) return invalid("removed file");
  }
  for (const v1::TieGroup& tie : manifest.ties()) {
    if (tie.names_size() < 2) return invalid("tie");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> EncodeManifest(v1::Manifest manifest) {
  manifest.set_manifest_checksum(kBlankChecksum);
  json::PrintOptions options;
  options.add_whitespace = true;
  options.preserve_proto_field_names = true;
  options.unquote_int64_if_possible = true;
  std::string text;
  TP_RETURN_IF_ERROR(json::MessageToJsonString(manifest, &text, options));
  text.replace(text.find(kBlankChecksum), kBlankChecksum.size(), FormatChecksum(Checksum(text)));
  // A checkpoint that could not be opened must not be committed.
  if (std::ssize(text) > kMaxManifestBytes) {
    return absl::ResourceExhaustedError(absl::StrCat("the ties, metrics and file names take ",
                                                     text.size(), " bytes, more than the limit of ",
                                                     kMaxManifestBytes));
  }
  TP_RETURN_IF_ERROR(DecodeManifest(text).status());
  return text;
}

absl::StatusOr<v1::Manifest> DecodeManifest(std::string text) {
  json::ParseOptions options;
  options.ignore_unknown_fields = true;
  v1::Manifest manifest;
  const absl::Status parsed = json::JsonStringToMessage(text, &manifest, options);
  const std::string recorded = TakeChecksum(text);
  if (recorded != FormatChecksum(Checksum(text))) {
    const absl::Status supported = parsed.ok() ? CheckSupported(manifest) : absl::OkStatus();
    return absl::DataLossError(
        absl::StrCat(kManifestFile, " is damaged or was edited: it does not match its own checksum",
                     supported.ok() ? "" : "; as it stands, ", supported.message()));
  }
  if (!parsed.ok()) {
    return absl::DataLossError(
        absl::StrCat(kManifestFile, " cannot be parsed: ", Printable(parsed.message())));
  }
  TP_RETURN_IF_ERROR(CheckSupported(manifest));
  TP_RETURN_IF_ERROR(CheckSense(manifest));
  return manifest;
}

absl::StatusOr<v1::Manifest> ReadManifest(const ReadableFile& file) {
  absl::StatusOr<std::string> text = ReadAll(file, kMaxManifestBytes);
  if (!text.ok()) return InContext(kManifestFile, text.status());
  return DecodeManifest(*std::move(text));
}

uint64_t ChecksumOf(const v1::StoredFile& file) {
  uint64_t checksum = 0;
  return absl::SimpleHexAtoi(file.checksum(), &checksum) ? checksum : 0;
}

std::string_view AdviceOnChange(const v1::StoredFile& file) {
  if (!file.has_blocks() || file.path().ends_with(".safetensors")) return "";
  return " (if that is your edit, accept it with `tiepoint amend`)";
}

std::string SideFileOf(const v1::Manifest& manifest, std::string_view side_file) {
  if (!manifest.has_stripped()) return std::string(side_file);
  return absl::StrCat(kStrippedPrefix, side_file.substr(side_file.find('/') + 1));
}

bool IsAttached(const v1::StoredFile& file) {
  const bool is_empty_model = file.path().ends_with(".safetensors") &&
                              file.size() == std::ssize(EncodeSafetensorsHeader({}));
  return file.has_blocks() && !is_empty_model && !file.path().starts_with("state/");
}

bool IsStateFile(std::string_view path) {
  return path == kValuesFile || path == kPerRankFile || path.starts_with(kStateTensorsPrefix);
}

int64_t TotalSize(const v1::Manifest& manifest) {
  int64_t total = 0;
  for (const v1::StoredFile& file : manifest.files()) total += file.size();
  return total;
}

}  // namespace tiepoint
