#ifndef TIEPOINT_BASE_TEXT_H_
#define TIEPOINT_BASE_TEXT_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tiepoint {

// How things are written in messages and tables.

bool IsUtf8(std::string_view text);

// Escapes whatever a terminal or a log would not show as text.
std::string Printable(std::string_view text);

// 'text', printable, and shortened if it is very long.
std::string Quote(std::string_view text);

// "rank 3", or "ranks 1, 2, 5-9".
std::string FormatRanks(std::vector<int> ranks);

// The first few items, then "and N more".
std::string FormatList(const std::vector<std::string>& items, std::string_view separator = ", ");

// "2.47 GB"
std::string FormatBytes(int64_t bytes);

}  // namespace tiepoint

#endif  // TIEPOINT_BASE_TEXT_H_
