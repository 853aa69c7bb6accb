#ifndef TIEPOINT_CONVERT_CHECKPOINT_FOLDER_H_
#define TIEPOINT_CONVERT_CHECKPOINT_FOLDER_H_

#include <filesystem>
#include <string_view>

namespace tiepoint {

// What lies at a path, for the frameworks that name a checkpoint by one. Links are followed, and
// what cannot be examined counts as absent.

// Whether it is a folder that no save of ours made. A damaged checkpoint is ours.
bool IsForeignFolder(const std::filesystem::path& path);

// A note in `run` says that saves come there through the symbolic link that `key` stands for.
bool HasLinkNote(const std::filesystem::path& run, std::string_view key);
// A failure is ignored. Without the note, the next save moves the link aside and says so.
void WriteLinkNote(const std::filesystem::path& run, std::string_view key);

}  // namespace tiepoint

#endif  // TIEPOINT_CONVERT_CHECKPOINT_FOLDER_H_
