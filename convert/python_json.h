#ifndef TIEPOINT_CONVERT_PYTHON_JSON_H_
#define TIEPOINT_CONVERT_PYTHON_JSON_H_

#include <optional>
#include <string>
#include <string_view>

namespace tiepoint {

// JSON as Python writes it: with NaN, Infinity, numbers of any size and lone surrogates. It may be
// UTF-8, or UTF-16 after a byte order mark, which PowerShell writes.

// The same text for a strict parser. A number that no double holds becomes 0, and a lone surrogate
// U+FFFD. Other faults remain.
std::string ToStrictJson(std::string_view bytes);

// A Hugging Face config in which it and the configs inside it name `dtype`. All other bytes stay.
// Nothing if `bytes` is not a JSON object.
std::optional<std::string> SetConfigDType(std::string_view bytes, std::string_view dtype);

}  // namespace tiepoint

#endif  // TIEPOINT_CONVERT_PYTHON_JSON_H_
