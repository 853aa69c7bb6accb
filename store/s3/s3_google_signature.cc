#include "store/s3/s3_google_signature.h"

#include <aws/core/http/HttpTypes.h>
#include <aws/core/utils/HashingUtils.h>

#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"

namespace tiepoint {
namespace {

using Aws::Utils::HashingUtils;

std::string Hmac(std::string_view key, std::string_view text) {
  const auto buffer = [](std::string_view bytes) {
    return Aws::Utils::ByteBuffer(reinterpret_cast<const unsigned char*>(bytes.data()),
                                  bytes.size());
  };
  const auto mac = HashingUtils::CalculateSHA256HMAC(buffer(text), buffer(key));
  return {reinterpret_cast<const char*>(mac.GetUnderlyingData()), mac.GetLength()};
}

}  // namespace

void SignForGoogle(const Aws::Auth::AWSCredentials& credentials, Aws::Http::HttpRequest& request) {
  // Without credentials the SDK has not signed it.
  if (!request.HasHeader("x-amz-date")) return;
  for (const auto& [name, value] : request.GetHeaders()) {
    if (std::string_view rest = name; absl::ConsumePrefix(&rest, "x-amz-")) {
      request.DeleteHeader(name.c_str());
      request.SetHeaderValue(absl::StrCat("x-goog-", rest), value);
    }
  }
  std::string headers;
  std::vector<std::string> names;
  for (const auto& [name, value] : request.GetHeaders()) {
    if (name != "host" && !name.starts_with("x-goog-")) continue;
    absl::StrAppend(&headers, name, ":", value, "\n");
    names.push_back(name);
  }
  const std::string signed_names = absl::StrJoin(names, ";");
  // The SDK's signer has sorted and encoded the query.
  const std::string canonical = absl::StrCat(
      Aws::Http::HttpMethodMapper::GetNameForHttpMethod(request.GetMethod()), "\n",
      request.GetUri().GetURLEncodedPath(), "\n", absl::StripPrefix(request.GetQueryString(), "?"),
      "\n", headers, "\n", signed_names, "\n", request.GetHeaderValue("x-goog-content-sha256"));

  const std::string time = request.GetHeaderValue("x-goog-date");
  const std::vector<std::string> steps = {time.substr(0, 8), "auto", "storage", "goog4_request"};
  const std::string scope = absl::StrJoin(steps, "/");
  std::string key = "GOOG4" + credentials.GetAWSSecretKey();
  for (const std::string& step : steps) key = Hmac(key, step);
  const std::string signature =
      Hmac(key, absl::StrCat("GOOG4-HMAC-SHA256\n", time, "\n", scope, "\n",
                             HashingUtils::HexEncode(HashingUtils::CalculateSHA256(canonical))));
  request.SetAuthorization(absl::StrCat(
      "GOOG4-HMAC-SHA256 Credential=", credentials.GetAWSAccessKeyId(), "/", scope,
      ", SignedHeaders=", signed_names, ", Signature=", absl::BytesToHexString(signature)));
}

}  // namespace tiepoint
