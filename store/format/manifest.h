#ifndef TIEPOINT_STORE_FORMAT_MANIFEST_H_
#define TIEPOINT_STORE_FORMAT_MANIFEST_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "store/storage.h"
#include "tiepoint/v1/manifest.pb.h"

namespace tiepoint {

// The newest stored format: the one that is written.
inline constexpr int kFormatVersion = 1;
// A required feature: releases that lack it would look for the side files in the wrong place.
inline constexpr std::string_view kStrippedFeature = "stripped";

// The text of tiepoint.json, with its own checksum in it.
absl::StatusOr<std::string> EncodeManifest(v1::Manifest manifest);

// Ignores unknown fields. kDataLoss if the text is damaged or makes no sense; kUnimplemented,
// naming it, for a newer version, a required feature or a checksum that this release lacks.
absl::StatusOr<v1::Manifest> DecodeManifest(std::string text);
absl::StatusOr<v1::Manifest> ReadManifest(const ReadableFile& file);

// Of a file in a decoded manifest.
uint64_t ChecksumOf(const v1::StoredFile& file);

// What to add to a report that this file is not as it was saved. Empty unless it is an attached
// one.
std::string_view AdviceOnChange(const v1::StoredFile& file);
// Where this checkpoint has one of the side files of names.h. A strip writes them anew, under other
// names, since it must leave the old ones whole until it has replaced the manifest.
std::string SideFileOf(const v1::Manifest& manifest, std::string_view side_file);

// Whether a file that holds no tensor was attached by the save, and is none of its own.
bool IsAttached(const v1::StoredFile& file);

// Whether the file of this path holds optimizer state or plain values, as a save has written it.
bool IsStateFile(std::string_view path);

// The bytes in all its files.
int64_t TotalSize(const v1::Manifest& manifest);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_FORMAT_MANIFEST_H_
