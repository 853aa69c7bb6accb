#ifndef TIEPOINT_CLI_SUGGESTION_H_
#define TIEPOINT_CLI_SUGGESTION_H_

#include <string>
#include <string_view>
#include <vector>

namespace tiepoint {

// The one of `commands` that somebody who typed `word` probably meant. Empty if none is near.
std::string SuggestCommand(std::string_view word, const std::vector<std::string>& commands);

}  // namespace tiepoint

#endif  // TIEPOINT_CLI_SUGGESTION_H_
