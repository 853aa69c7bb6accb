#ifndef TIEPOINT_SHARD_DESCRIBE_H_
#define TIEPOINT_SHARD_DESCRIBE_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "tiepoint/shard/piece.h"
#include "tiepoint/shard/value.h"

namespace tiepoint {

// How tensors and values are written in messages and tables.

// "tensor 'w'", "tensor 'w' of part 'ema'", "state tensor 'm'" or "attached file 'a.json'".
std::string DescribeTensor(std::string_view part, std::string_view name);

// "[5, 3]"
std::string FormatShape(std::span<const int64_t> shape);

// "[0:2, 0:3]"
std::string FormatBox(const Box& box);

// "['data'][0]"
std::string FormatPath(const Value::Path& path);

}  // namespace tiepoint

#endif  // TIEPOINT_SHARD_DESCRIBE_H_
