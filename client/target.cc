#include "client/target.h"

#include <cstddef>
#include <string>
#include <string_view>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "shard/status_macros.h"
#include "shard/text.h"
#include "store/names.h"

namespace tiepoint {

absl::StatusOr<Target> Target::Parse(std::string_view text) {
  std::string_view rest = text;
  if (!absl::ConsumePrefix(&rest, "grpc://")) {
    // The second is what a path library makes of a URL. Neither should become a local folder.
    if (text.empty() || absl::StrContains(text, "://") || text.starts_with("grpc:/")) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the target ", Quote(text), " is neither a folder nor of the form grpc://HOST:PORT/RUN"));
    }
    return Target{.run = std::string(text)};
  }
  absl::ConsumeSuffix(&rest, "/");
  const size_t slash = rest.find('/');
  Target target;
  TP_ASSIGN_OR_RETURN(target.daemon, Address::Parse(rest.substr(0, slash)));
  if (slash == std::string_view::npos) return target;
  target.run = rest.substr(slash + 1);
  TP_RETURN_IF_ERROR(CheckName("run", target.run));
  return target;
}

absl::StatusOr<Target> Target::ParseRun(std::string_view text) {
  TP_ASSIGN_OR_RETURN(Target target, Parse(text));
  if (!target.run.empty()) return target;
  return absl::InvalidArgumentError(
      absl::StrCat("the target ", Quote(text), " names no run; write grpc://HOST:PORT/RUN"));
}

}  // namespace tiepoint
