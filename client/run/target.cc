#include "client/run/target.h"

#include <cstddef>
#include <string>
#include <string_view>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "store/names.h"
#include "store/open_storage.h"

namespace tiepoint {

absl::StatusOr<Target> Target::Parse(std::string_view text) {
  std::string_view rest = text;
  const bool tls = absl::ConsumePrefix(&rest, "grpcs://");
  if (!tls && !absl::ConsumePrefix(&rest, "grpc://")) {
    // A path library makes "grpc:/" of a URL. That should not become a local folder either.
    const bool is_url = absl::StrContains(text, "://") || text.starts_with("grpc:/") ||
                        text.starts_with("grpcs:/") || text.starts_with("s3:/");
    if (text.empty() || (is_url && !text.starts_with(kS3Scheme))) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the target ", Quote(text),
          " is neither a folder nor of the form grpc://HOST:PORT/RUN or s3://BUCKET/PREFIX"));
    }
    return Target{.run = std::string(text)};
  }
  absl::ConsumeSuffix(&rest, "/");
  const size_t slash = rest.find('/');
  Target target;
  TP_ASSIGN_OR_RETURN(target.daemon, Address::Parse(rest.substr(0, slash)));
  target.daemon->tls = tls;
  if (slash == std::string_view::npos) return target;
  target.run = rest.substr(slash + 1);
  if (const size_t last = rest.rfind('/'); last != slash && last == rest.find('/', slash + 1)) {
    return InContext(absl::StrCat("give ", Quote(text.substr(0, rest.data() - text.data() + last)),
                                  " as the target, and ", Quote(rest.substr(last + 1)),
                                  " as the checkpoint's name"),
                     CheckName("run", target.run));
  }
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
