#ifndef TIEPOINT_BASE_AVAILABLE_MEMORY_H_
#define TIEPOINT_BASE_AVAILABLE_MEMORY_H_

#include <cstdint>
#include <filesystem>

namespace tiepoint {

// The bytes that this process could still take without swapping, within the limits of its control
// groups. The kernel's files are looked for below `root`.
int64_t AvailableMemory(const std::filesystem::path& root = "/");

}  // namespace tiepoint

#endif  // TIEPOINT_BASE_AVAILABLE_MEMORY_H_
