#ifndef TIEPOINT_BASE_WARNINGS_H_
#define TIEPOINT_BASE_WARNINGS_H_

#include <functional>
#include <string>
#include <string_view>

namespace tiepoint {

// Takes a message for the user, from any thread. Of those with one topic, only the first need be
// shown.
using WarningSink = std::function<void(std::string_view topic, const std::string& message)>;

// Takes a line for a log, from any thread: what needs no action, such as a request that is
// repeated.
using EventSink = std::function<void(const std::string& message)>;

// Gives `show` the first message of each topic. Without `show`, they go to the log.
WarningSink OncePerTopic(std::function<void(const std::string&)> show);

}  // namespace tiepoint

#endif  // TIEPOINT_BASE_WARNINGS_H_
