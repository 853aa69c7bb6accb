#include "store/format/safetensors.h"

#include <string>
#include <vector>

#include "store/folder/folder_storage.h"
#include "tests/support/testing.h"

namespace tiepoint::testing {
namespace {

absl::StatusOr<SafetensorsHeader> Read(const std::string& bytes) {
  const TempFolder folder;
  WriteBytes(folder / "file", bytes);
  return ReadSafetensorsHeader(
      *Must(Must(OpenFolderStorage(folder.path()))->Open("file", Caching::kCached)));
}

std::string FileOf(const std::string& json, int data_bytes) {
  const uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + json +
         std::string(data_bytes, 'x');
}

std::string Entry(const std::string& name, const std::string& shape, const std::string& offsets) {
  return "\"" + name + R"(":{"dtype":"U8","shape":)" + shape + R"(,"data_offsets":)" + offsets +
         "}";
}

TEST(SafetensorsTest, AHeaderIsPaddedWithSpacesAndReadsBack) {
  const std::vector<SafetensorsEntry> entries = {{"a\"\n", DType::kF32, {}, {0, 4}},
                                                 {"b", DType::kBF16, {0, 3}, {4, 4}}};
  const std::string header = EncodeSafetensorsHeader(entries);
  EXPECT_EQ(header.size(), 4096);
  EXPECT_THAT(header.substr(8), ::testing::StartsWith(R"({"__metadata__":{"format":"pt"},)"));
  EXPECT_EQ(header.back(), ' ');
  EXPECT_EQ(Must(Read(header + "1234")).entries, entries);
}

TEST(SafetensorsTest, EachMalformedHeaderIsNamed) {
  const auto damaged = [](const char* phrase) {
    return Fails(absl::StatusCode::kDataLoss, phrase);
  };
  EXPECT_OK(Read(FileOf("{}", 0)));
  EXPECT_THAT(Read("abc"), damaged("ends at byte 3"));
  EXPECT_THAT(Read("version https://git-lfs"), damaged("not a safetensors file"));
  EXPECT_THAT(Read(FileOf("[1", 0)), damaged("JSON"));
  EXPECT_THAT(Read(FileOf(R"({"a":7})", 0)), damaged("no dtype"));
  EXPECT_THAT(Read(FileOf("{" + Entry("a", "[-1]", "[0,1]") + "}", 1)), damaged("shape"));
  EXPECT_THAT(Read(FileOf("{" + Entry("a", "[2]", "[0,1]") + "}", 1)), damaged("do not span 2"));
  EXPECT_THAT(Read(FileOf("{" + Entry("a", "[1]", "[1,2]") + "}", 2)), damaged("begins at byte 1"));
  EXPECT_THAT(Read(FileOf("{" + Entry("a", "[2]", "[0,2]") + "}", 1)), damaged("holds 1"));
}

}  // namespace
}  // namespace tiepoint::testing
