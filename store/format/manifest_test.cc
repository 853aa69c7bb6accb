#include "store/format/manifest.h"

#include <limits>
#include <string>

#include "absl/strings/str_replace.h"
#include "shard/geometry/checksum.h"
#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

using Code = absl::StatusCode;

std::string Sample() {
  v1::Manifest manifest;
  manifest.set_format_version(1);
  manifest.set_sequence(3);
  manifest.set_step(0);
  manifest.set_checksum_algorithm(kChecksumAlgorithm);
  manifest.set_block_size(4096);
  (*manifest.mutable_metrics())["loss"] = std::numeric_limits<double>::infinity();
  v1::StoredFile& file = *manifest.add_files();
  file.set_path("model.safetensors");
  file.set_checksum(FormatChecksum(0));
  return Must(EncodeManifest(manifest));
}

// The sample as another release might have written it, sealed as docs/reference/format.md says.
std::string Edited(const std::string& from, const std::string& to) {
  std::string text = absl::StrReplaceAll(Sample(), {{from, to}});
  const size_t digits = text.find(": \"") + 3;
  text.replace(digits, 16, 16, '0');
  return text.replace(digits, 16, FormatChecksum(Checksum(text)));
}

TEST(ManifestTest, RoundTrips) {
  const v1::Manifest manifest = Must(DecodeManifest(Sample()));
  EXPECT_TRUE(manifest.has_step());
  EXPECT_EQ(manifest.metrics().at("loss"), std::numeric_limits<double>::infinity());
}

TEST(ManifestTest, EveryFlippedBitAndEveryCutIsDamage) {
  const std::string text = Sample();
  for (size_t at = 0; at < text.size(); ++at) {
    ASSERT_THAT(DecodeManifest(text.substr(0, at)), Fails(Code::kDataLoss)) << at;
    for (int bit = 0; bit < 8; ++bit) {
      std::string flipped = text;
      flipped[at] = static_cast<char>(flipped[at] ^ (1 << bit));
      ASSERT_THAT(DecodeManifest(flipped), Fails(Code::kDataLoss)) << at;
    }
  }
}

TEST(ManifestTest, UnknownFieldsAreIgnoredAndUnknownDemandsRefusedByName) {
  const std::string version = R"("format_version": 1)";
  EXPECT_OK(DecodeManifest(Edited(version, version + R"(, "colour": {"a": [1]})")));
  EXPECT_THAT(DecodeManifest(Edited(version, R"("format_version": 2)")),
              Fails(Code::kUnimplemented, "format version 2"));
  EXPECT_THAT(DecodeManifest(Edited(version, version + R"(, "required_features": ["zstd"])")),
              Fails(Code::kUnimplemented, "'zstd'"));
  EXPECT_THAT(DecodeManifest(Edited("CRC-64/NVME", "MD5")), Fails(Code::kUnimplemented, "'MD5'"));
}

TEST(ManifestTest, AFileOutsideTheFolderIsRefused) {
  EXPECT_THAT(DecodeManifest(Edited("model.safetensors", "../../x")),
              Fails(Code::kDataLoss, "'../../x'"));
}

}  // namespace
}  // namespace tiepoint::testing
