#include "ui/page_server.h"

#include <httplib.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "rpc/wire.h"
#include "ui/assets.h"
#include "ui/page_data.h"

namespace tiepoint::ui {
namespace {

using httplib::Request;
using httplib::Response;

// Plotly styles its plots inline. No script may be, and nothing comes from another host.
constexpr const char* kPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

// It takes as long wherever the first wrong letter is.
bool StartsWithSecret(std::string_view text, std::string_view secret) {
  if (text.size() < secret.size()) return false;
  int difference = 0;
  for (size_t i = 0; i < secret.size(); ++i) difference |= text[i] ^ secret[i];
  return difference == 0;
}

const char* TypeOf(std::string_view file) {
  if (file.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (file.ends_with(".svg")) return "image/svg+xml";
  return file.ends_with(".css") ? "text/css; charset=utf-8" : "text/html; charset=utf-8";
}

absl::StatusOr<PageData::Query> QueryOf(const Request& request) {
  PageData::Query query{request.get_param_value("run"), request.get_param_value("checkpoint"),
                        request.get_param_value("find")};
  for (const auto& [name, number] : {std::pair("from", &query.from), {"last", &query.last}}) {
    if (request.has_param(name) &&
        (!absl::SimpleAtoi(request.get_param_value(name), number) || *number < 0))
      return absl::InvalidArgumentError(absl::StrCat("`", name, "` must be a count"));
  }
  return query;
}

void Answer(const absl::StatusOr<Json>& answer, Response& response) {
  if (absl::IsInvalidArgument(answer.status())) {
    response.status = httplib::BadRequest_400;
  } else if (!answer.ok()) {
    response.status =
        absl::IsNotFound(answer.status()) ? httplib::NotFound_404 : httplib::BadGateway_502;
  }
  response.set_content(Dump(answer.ok() ? *answer : Json{{"error", answer.status().message()}}, -1),
                       "application/json");
}

class HttpServer final : public PageServer {
 public:
  HttpServer(const std::string& target, const ConnectOptions& connect, Address listen)
      : data_(target, connect), listen_(std::move(listen)) {}
  ~HttpServer() override {
    http_.stop();
    if (thread_.joinable()) thread_.join();
  }

  absl::Status Listen() {
    TP_RETURN_IF_ERROR(data_.Runs({}).status());
    Configure();
    AddRoutes();
    const bool is_ipv6 = listen_.host.starts_with('[');
    const std::string host =
        is_ipv6 ? listen_.host.substr(1, listen_.host.size() - 2) : listen_.host;
    const int port = listen_.port == 0
                         ? http_.bind_to_any_port(host)
                         : (http_.bind_to_port(host, listen_.port) ? listen_.port : -1);
    if (port < 0) {
      return absl::UnavailableError(absl::StrCat(
          "cannot listen on ", Quote(listen_.ToString()),
          ": the port is taken, or the address is not this host's; choose another with --listen"));
    }
    shown_host_ = listen_.host;
    if (host == "0.0.0.0" || host == "::") {
      std::array<char, HOST_NAME_MAX + 1> name{};
      gethostname(name.data(), HOST_NAME_MAX);
      shown_host_ = name.data();
    }
    url_ = absl::StrCat("http://", shown_host_, ":", port, prefix_);
    thread_ = std::thread([this] { http_.listen_after_bind(); });
    http_.wait_until_ready();
    return absl::OkStatus();
  }

  const std::string& url() const override { return url_; }

 private:
  // The port does not count, since a tunnel changes it.
  bool IsOwnHost(const Request& request) const {
    const std::string given = absl::AsciiStrToLower(request.get_header_value("Host"));
    const size_t colon = given.rfind(':');
    const std::string host = given.ends_with(']') ? given : given.substr(0, colon);
    if (request.get_header_value_count("Host") != 1) return false;
    return host == "localhost" || host == "127.0.0.1" || host == "[::1]" ||
           host == absl::AsciiStrToLower(shown_host_) ||
           host == Address::HostOf(request.local_addr);
  }

  void Configure() {
    // The library would also set SO_REUSEPORT, and let a second server share the port unnoticed.
    http_.set_socket_options([](socket_t socket) {
      const int on = 1;
      setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    });
    http_.set_tcp_nodelay(true);
    http_.set_payload_max_length(1);
    http_.set_keep_alive_timeout(1);
    http_.set_default_headers({{"Content-Security-Policy", kPolicy},
                               {"Referrer-Policy", "no-referrer"},
                               {"X-Content-Type-Options", "nosniff"},
                               {"Cache-Control", "no-store"}});
    http_.set_pre_routing_handler([this](const Request& request, Response& response) {
      const bool is_own_host = IsOwnHost(request);
      if (is_own_host && StartsWithSecret(request.path, prefix_))
        return httplib::Server::HandlerResponse::Unhandled;
      response.status = is_own_host ? httplib::Unauthorized_401 : httplib::Forbidden_403;
      response.set_content(is_own_host ? "Open the whole address that `tiepoint ui` has printed.\n"
                                       : "This page is not served under that host name.\n",
                           "text/plain");
      return httplib::Server::HandlerResponse::Handled;
    });
  }

  void AddRoutes() {
    const auto asking = [this](absl::StatusOr<Json> (PageData::*ask)(const PageData::Query&)) {
      return [this, ask](const Request& request, Response& response) {
        const absl::StatusOr<PageData::Query> query = QueryOf(request);
        Answer(query.ok() ? (data_.*ask)(*query) : query.status(), response);
      };
    };
    http_.Get("/:token/api/runs", asking(&PageData::Runs));
    http_.Get("/:token/api/run", asking(&PageData::Run));
    http_.Get("/:token/api/checkpoint", asking(&PageData::Contents));
    http_.Get("/:token/api/stats", asking(&PageData::Stats));
    http_.Post("/:token/api/stats", asking(&PageData::StartStats));
    http_.Post("/:token/api/verify", asking(&PageData::StartVerifying));
    const auto send = [](const std::string& file, Response& response) {
      if (const std::optional<std::string_view> asset = FindAsset(file)) {
        response.set_content(asset->data(), asset->size(), TypeOf(file));
      } else {
        response.status = httplib::NotFound_404;
      }
    };
    http_.Get(prefix_,
              [send](const Request&, Response& response) { send("index.html", response); });
    http_.Get("/:token/:file", [send](const Request& request, Response& response) {
      send(request.path_params.at("file"), response);
    });
  }

  PageData data_;
  const Address listen_;
  const std::string prefix_ = absl::StrCat("/", RandomId(), "/");
  std::string shown_host_;
  std::string url_;
  httplib::Server http_;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<PageServer>> PageServer::Start(const std::string& target,
                                                              const ConnectOptions& connect,
                                                              const PageOptions& options) {
  TP_ASSIGN_OR_RETURN(Address listen, Address::Parse(options.listen));
  auto server = std::make_unique<HttpServer>(target, connect, std::move(listen));
  TP_RETURN_IF_ERROR(server->Listen());
  return server;
}

}  // namespace tiepoint::ui
