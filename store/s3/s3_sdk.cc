#include "store/s3/s3_sdk.h"

#include <aws/core/Aws.h>
#include <aws/core/client/ClientConfiguration.h>
#include <aws/core/http/HttpClientFactory.h>
#include <aws/core/http/HttpResponse.h>
#include <aws/core/http/curl/CurlHttpClient.h>
#include <aws/core/http/standard/StandardHttpRequest.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "store/s3/s3_settings.h"

namespace tiepoint {
namespace {

namespace http = Aws::Http;
using Aws::Client::ClientConfiguration;
using Limiter = Aws::Utils::RateLimits::RateLimiterInterface;

// The name in lower case takes precedence over that in upper case.
std::string ProxyVariable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr) value = std::getenv(absl::AsciiStrToUpper(name).c_str());
  return value == nullptr ? "" : value;
}

// Left to itself, libcurl would read all_proxy and not HTTP_PROXY, unlike the AWS command.
ClientConfiguration ForScheme(ClientConfiguration settings, const std::string& scheme) {
  settings.caFile = settings.proxyCaFile = CertificateFile();
  settings.allowSystemProxy = false;
  const std::string no_proxy = ProxyVariable("no_proxy");
  if (no_proxy == "*") return settings;

  const std::string url = ProxyVariable(scheme + "_proxy");
  std::string_view proxy = url;
  settings.proxyScheme =
      absl::ConsumePrefix(&proxy, "https://") ? http::Scheme::HTTPS : http::Scheme::HTTP;
  absl::ConsumePrefix(&proxy, "http://");
  // libcurl finds the user, the password and the port in the proxy's host string.
  settings.proxyHost = proxy;

  // A host's own services for credentials are out of any proxy's reach.
  std::vector<std::string> direct = {"169.254.0.0/16", "fd00:ec2::/32"};
  for (const std::string_view host : absl::StrSplit(no_proxy, ',', absl::SkipWhitespace())) {
    // libcurl would not match an entry that has a port.
    direct.emplace_back(std::ranges::count(host, ':') == 1 ? host.substr(0, host.find(':')) : host);
  }
  settings.nonProxyHosts = Aws::Utils::Array<Aws::String>(direct.size());
  std::ranges::copy(direct, settings.nonProxyHosts.GetUnderlyingData());
  return settings;
}

class Client : public http::HttpClient {
 public:
  explicit Client(const ClientConfiguration& settings)
      : plain_(ForScheme(settings, "http")), secure_(ForScheme(settings, "https")) {}

  std::shared_ptr<http::HttpResponse> MakeRequest(const std::shared_ptr<http::HttpRequest>& request,
                                                  Limiter* reads, Limiter* writes) const override {
    const bool secure = request->GetUri().GetScheme() == http::Scheme::HTTPS;
    auto response = (secure ? secure_ : plain_).MakeRequest(request, reads, writes);
    const auto& handler = request->GetHeadersReceivedEventHandler();
    if (handler && !response->HasClientError()) handler(request.get(), response.get());
    return response;
  }

  bool IsDefaultAwsHttpClient() const override { return true; }

 private:
  const http::CurlHttpClient plain_;
  const http::CurlHttpClient secure_;
};

class Factory : public http::HttpClientFactory {
 public:
  std::shared_ptr<http::HttpClient> CreateHttpClient(
      const ClientConfiguration& settings) const override {
    return std::make_shared<Client>(settings);
  }

  std::shared_ptr<http::HttpRequest> CreateHttpRequest(
      const Aws::String& uri, http::HttpMethod method,
      const Aws::IOStreamFactory& streams) const override {
    return CreateHttpRequest(http::URI(uri), method, streams);
  }

  std::shared_ptr<http::HttpRequest> CreateHttpRequest(
      const http::URI& uri, http::HttpMethod method,
      const Aws::IOStreamFactory& streams) const override {
    auto request = std::make_shared<http::Standard::StandardHttpRequest>(uri, method);
    request->SetResponseStreamFactory(streams);
    return request;
  }

  void InitStaticState() override { http::CurlHttpClient::InitGlobalState(); }
};

// For web identities and `aws login`, whose clients do not come from the factory.
std::shared_ptr<Aws::Crt::Io::TlsConnectionOptions> MakeTlsOptions() {
  namespace io = Aws::Crt::Io;
  auto options = io::TlsContextOptions::InitDefaultClient();
  // If the file cannot be read, the system's authorities remain.
  options.OverrideDefaultTrustStore(nullptr, CertificateFile().c_str());
  const io::TlsContext context(options, io::TlsMode::CLIENT);
  return std::make_shared<io::TlsConnectionOptions>(context.NewConnectionOptions());
}

}  // namespace

void StartAwsSdk() {
  // Never shut down, as threads may still be in a call when the process exits.
  static const absl::NoDestructor<Aws::SDKOptions> sdk([] {
    Aws::SDKOptions options;
    options.httpOptions.compliantRfc3986Encoding = true;
    options.httpOptions.httpClientFactory_create_fn = [] { return std::make_shared<Factory>(); };
    options.ioOptions.tlsConnectionOptions_create_fn = MakeTlsOptions;
    Aws::InitAPI(options);
    return options;
  }());
}

}  // namespace tiepoint
