#ifndef TIEPOINT_BASE_VERSION_H_
#define TIEPOINT_BASE_VERSION_H_

#include <string_view>

namespace tiepoint {

// As tiepoint.__version__, which a test compares it with.
inline constexpr std::string_view kVersion = "0.1.0";

}  // namespace tiepoint

#endif  // TIEPOINT_BASE_VERSION_H_
