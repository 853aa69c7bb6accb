#include "store/s3/s3_settings.h"

#include <aws/core/auth/AWSCredentialsProvider.h>
#include <aws/core/config/ConfigAndCredentialsCacheManager.h>
#include <aws/core/platform/Environment.h>
#include <unistd.h>

#include <algorithm>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"

namespace tiepoint {
namespace {

using Aws::Environment::GetEnv;

Aws::Config::Profile Profile() {
  return Aws::Config::GetCachedConfigProfile(Aws::Auth::GetConfigProfileName());
}

std::string Setting(const char* variable, const char* key) {
  const std::string value = GetEnv(variable);
  return value.empty() ? Profile().GetValue(key) : value;
}

bool HasOwnEndpoint() {
  if (absl::EqualsIgnoreCase(
          Setting("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "ignore_configured_endpoint_urls"),
          "true")) {
    return false;
  }
  const Aws::Config::Profile profile = Profile();
  return !GetEnv("AWS_ENDPOINT_URL").empty() || !GetEnv("AWS_ENDPOINT_URL_S3").empty() ||
         !profile.GetGlobalEndpointUrl().empty() ||
         profile.GetServices().GetEndpoints().contains("S3");
}

}  // namespace

std::string CertificateFile() {
  for (const std::string& path : {Setting("AWS_CA_BUNDLE", "ca_bundle"), GetEnv("SSL_CERT_FILE"),
                                  GetEnv("REQUESTS_CA_BUNDLE")}) {
    if (!path.empty()) return path;
  }
  // The libraries that we ship would look where they were built. These are Red Hat's and SUSE's.
  for (const char* path : {"/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"}) {
    if (access(path, R_OK) == 0) return path;
  }
  return "/etc/ssl/certs/ca-certificates.crt";
}

bool UsesVirtualHosts() {
  // The SDK takes the lines that are indented under "s3 =" for keys of the profile.
  const std::string style = Profile().GetValue("addressing_style");
  // Stores other than Amazon's seldom have a host name for each bucket.
  return style == "virtual" || (style != "path" && !HasOwnEndpoint());
}

int MostTries() {
  int tries = 0;
  if (!absl::SimpleAtoi(Setting("AWS_MAX_ATTEMPTS", "max_attempts"), &tries)) return 0;
  return std::max(tries, 1);
}

}  // namespace tiepoint
