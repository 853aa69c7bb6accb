#ifndef TIEPOINT_UI_PAGE_SERVER_H_
#define TIEPOINT_UI_PAGE_SERVER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "tiepoint/client/options.h"

namespace tiepoint::ui {

struct PageOptions {
  std::string listen = "127.0.0.1:0";
};

// Serves the page over HTTP, on threads of its own, until it is destroyed.
//
// Every path begins with a random token, so other users of the host cannot read it. A request must
// also name this host in its Host header, so that no other site's name can be made to lead here.
class PageServer {
 public:
  // `target` is a run, or what holds runs. It fails if that cannot be read.
  static absl::StatusOr<std::unique_ptr<PageServer>> Start(const std::string& target,
                                                           const ConnectOptions& connect,
                                                           const PageOptions& options);
  virtual ~PageServer() = default;

  // With the token.
  virtual const std::string& url() const = 0;
};

}  // namespace tiepoint::ui

#endif  // TIEPOINT_UI_PAGE_SERVER_H_
