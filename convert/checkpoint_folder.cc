#include "convert/checkpoint_folder.h"

#include <filesystem>
#include <fstream>
#include <string_view>
#include <system_error>

#include "store/names.h"

namespace tiepoint {
namespace {

namespace fs = std::filesystem;

fs::path NotesOf(const fs::path& run) { return run / kPrivateFolder / "links"; }

}  // namespace

bool IsForeignFolder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored) && !fs::exists(path / kManifestFile, ignored) &&
         !fs::exists(path / kTableFile, ignored);
}

bool HasLinkNote(const fs::path& run, std::string_view key) {
  std::error_code ignored;
  return fs::exists(NotesOf(run) / key, ignored);
}

void WriteLinkNote(const fs::path& run, std::string_view key) {
  std::error_code ignored;
  fs::create_directories(NotesOf(run), ignored);
  const std::ofstream note(NotesOf(run) / key);
}

}  // namespace tiepoint
