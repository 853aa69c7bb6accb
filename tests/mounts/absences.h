// The names that this host remembers as missing. Paths are those of Locate, and may be empty. Any
// thread may call these, and they keep errno.

#ifndef TIEPOINT_TESTS_MOUNTS_ABSENCES_H_
#define TIEPOINT_TESTS_MOUNTS_ABSENCES_H_

#include <string>

namespace tiepoint::mounts {

// Whether the path, or a folder on the way to it, is remembered as missing.
bool SeemsAbsent(const std::string& path);
// After a failed call, remembers the first name on the way to `path` that is missing.
void NoteFailure(const std::string& path);
// Forgets the path and all below it.
void NoteMaking(const std::string& path);
// Forgets the names in the folder.
void NoteListing(const std::string& folder);

}  // namespace tiepoint::mounts

#endif  // TIEPOINT_TESTS_MOUNTS_ABSENCES_H_
