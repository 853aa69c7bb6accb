// The input is a manifest, a table, values and per-rank values. Their checksums are put right, as a
// forger would, and a checkpoint that then opens must point only into its own files.

#include "store/format/manifest.h"

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "shard/geometry/checksum.h"
#include "shard/value/value_codec.h"
#include "store/format/stored_checkpoint.h"
#include "store/names.h"
#include "tests/fuzz/input.h"

namespace tiepoint::fuzz {
namespace {

using Files = std::map<std::string_view, std::string>;

std::string WithOwnChecksum(std::string text) {
  constexpr std::string_view kKey = R"("manifest_checksum": ")";
  const size_t key = text.find(kKey);
  if (key == std::string::npos) return text;
  text.replace(key + kKey.size(), 16, 16, '0');
  return text.replace(key + kKey.size(), 16, FormatChecksum(Checksum(text)));
}

void Open(const Files& files) {
  const auto checkpoint = StoredCheckpoint::Open(
      [&](std::string_view path, Caching) -> absl::StatusOr<std::unique_ptr<ReadableFile>> {
        CHECK_OK(CheckFilePath(path));
        const auto found = files.find(path);
        if (found == files.end()) return absl::NotFoundError("there is no such file");
        return std::make_unique<MemoryFile>(found->second, std::ssize(found->second));
      },
      "it");
  if (!Accepted(checkpoint.status())) return;
  for (const TableEntry& entry : checkpoint->table()) {
    CHECK(entry.bytes.begin >= 0 && entry.bytes.size() >= 0);
    CHECK_LE(entry.bytes.end, checkpoint->manifest().files().at(entry.file).size());
    CHECK_EQ(checkpoint->table().at(entry.kept).part, entry.part);
    Accepted(checkpoint->OpenFile(entry.file, Caching::kCached).status());
  }
  CHECK_GE(checkpoint->values()->root().entries().size(), checkpoint->values()->entries().size());
  for (const auto& [path, value] : checkpoint->values()->per_rank()) {
    Accepted(checkpoint->ReadPerRank(path, int64_t{0}).status());
  }
}

void Fuzz(std::string_view input) {
  std::vector<std::string> parts = absl::StrSplit(input, kSeparator);
  parts.resize(4);
  Accepted(DecodeManifest(parts[0]).status());
  absl::StatusOr<v1::Manifest> manifest = DecodeManifest(WithOwnChecksum(parts[0]));
  if (!Accepted(manifest.status())) return;

  Files files = {{kTableFile, parts[1]}, {kValuesFile, parts[2]}, {kPerRankFile, parts[3]}};
  int64_t blocks = 0;
  for (const v1::StoredFile& file : manifest->files()) {
    if (file.has_blocks())
      blocks += (file.size() + manifest->block_size() - 1) / manifest->block_size();
  }
  files[kBlocksFile].resize(std::min<int64_t>(blocks, 1000) * sizeof(uint64_t));
  for (v1::StoredFile& file : *manifest->mutable_files()) {
    const auto found = files.find(file.path());
    if (found == files.end()) continue;
    file.set_size(std::ssize(found->second));
    file.set_checksum(FormatChecksum(Checksum(found->second)));
  }
  files[kManifestFile] = EncodeManifest(*manifest).value_or("");
  Open(files);
}

}  // namespace
}  // namespace tiepoint::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tiepoint::fuzz::Fuzz(tiepoint::fuzz::AsText(data, size));
  return 0;
}
