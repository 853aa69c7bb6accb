#include "store/s3/s3_connection.h"

#include <aws/core/auth/AWSCredentialsProviderChain.h>
#include <aws/core/client/DefaultRetryStrategy.h>
#include <aws/core/http/HttpResponse.h>
#include <aws/s3/S3ErrorMarshaller.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "base/retry_scope.h"
#include "base/text.h"
#include "store/s3/backoff.h"
#include "store/s3/s3_google_signature.h"
#include "store/s3/s3_sdk.h"
#include "store/s3/s3_settings.h"
#include "tiepoint/shard/errors.h"

namespace tiepoint {
namespace {

using Aws::S3::S3Error;
using Http = Aws::Http::HttpResponseCode;

// An endpoint that has never answered is more likely mistyped than busy.
constexpr absl::Duration kFirstAnswerTimeout = absl::Seconds(5);

Aws::S3::S3ClientConfiguration MakeSettings() {
  StartAwsSdk();
  Aws::S3::S3ClientConfiguration settings;
  settings.maxConnections = 64;
  settings.connectTimeoutMs = 5'000;
  // The longest silence. Completing a large upload can take a while.
  settings.requestTimeoutMs = 60'000;
  // The SDK's own retries can neither be given a deadline nor be interrupted.
  settings.retryStrategy = std::make_shared<Aws::Client::DefaultRetryStrategy>(0);
  // We give the checksums of parts ourselves, and check what we read against our own.
  settings.checksumConfig.requestChecksumCalculation =
      Aws::Client::RequestChecksumCalculation::WHEN_REQUIRED;
  settings.checksumConfig.responseChecksumValidation =
      Aws::Client::ResponseChecksumValidation::WHEN_REQUIRED;
  settings.useVirtualAddressing = UsesVirtualHosts();
  settings.allowSystemProxy = settings.credentialProviderConfig.allowSystemProxy = true;
  return settings;
}

// kUnavailable if another try may work.
absl::StatusCode CodeOf(const S3Error& error) {
  const std::string& name = error.GetExceptionName();
  const Http code = error.GetResponseCode();
  if (name == "NoSuchBucket") return absl::StatusCode::kFailedPrecondition;
  // Google says this with a 400.
  if (code == Http::NOT_IMPLEMENTED || name == "NotImplemented") {
    return absl::StatusCode::kUnimplemented;
  }
  // The SDK goes by the error's name, which differs between stores. It also knows of broken
  // connections, and of a clock that it has just corrected.
  if (code == Http::TOO_MANY_REQUESTS || code >= Http::INTERNAL_SERVER_ERROR ||
      name == "ConditionalRequestConflict" || error.ShouldRetry()) {
    return absl::StatusCode::kUnavailable;
  }
  switch (code) {
    case Http::NOT_FOUND:
      return absl::StatusCode::kNotFound;
    case Http::PRECONDITION_FAILED:
    case Http::CONFLICT:
      return absl::StatusCode::kAlreadyExists;
    case Http::UNAUTHORIZED:
    case Http::FORBIDDEN:
      return absl::StatusCode::kPermissionDenied;
    default:
      return absl::StatusCode::kFailedPrecondition;
  }
}

absl::Status Failure(const S3Error& error, std::string_view what, std::string_view more = {}) {
  const absl::StatusCode code = CodeOf(error);
  std::string text = absl::StrCat("cannot ", what, ": ", Printable(error.GetMessage()));
  if (!error.GetExceptionName().empty()) {
    absl::StrAppend(&text, " (", Printable(error.GetExceptionName()), ")");
  } else if (error.GetResponseCode() != Http::REQUEST_NOT_MADE) {
    absl::StrAppend(&text, " (HTTP ", static_cast<int>(error.GetResponseCode()), ")");
  }
  if (code == absl::StatusCode::kPermissionDenied) {
    text += "; check the AWS credentials and what they allow";
  }
  return WithKind({code, absl::StrCat(text, more)}, ErrorKind::kStorage);
}

// The region that a refusal sends us to, or nothing.
std::string RegionIn(const S3Error& error) {
  const Http code = error.GetResponseCode();
  if (code != Http::MOVED_PERMANENTLY && code != Http::TEMPORARY_REDIRECT &&
      code != Http::BAD_REQUEST) {
    return "";
  }
  return Aws::Client::S3ErrorMarshaller().ExtractRegion(error);
}

}  // namespace

S3Connection::S3Connection() : settings_(MakeSettings()) {
  most_tries_ = MostTries();
  credentials_ = std::make_shared<Aws::Auth::DefaultAWSCredentialsProviderChain>(
      settings_.ResolveCredentialProviderConfig());
  client_ = std::make_shared<Aws::S3::S3Client>(credentials_, nullptr, settings_);
}

void S3Connection::AddGoogleHeader(Aws::AmazonWebServiceRequest& request, const std::string& name,
                                   const std::string& value) const {
  request.SetAdditionalCustomHeaderValue(name, value);
  // The SDK sends the very object that it shows here.
  request.SetRequestSignedHandler([this](const Aws::Http::HttpRequest& signed_request) {
    SignForGoogle(credentials_->GetAWSCredentials(),
                  const_cast<Aws::Http::HttpRequest&>(signed_request));
  });
}

absl::Status S3Connection::Repeat(Aws::AmazonWebServiceRequest& request, std::string_view what,
                                  Aws::Http::HeaderValueCollection* headers, Try send) {
  request.SetHeadersReceivedEventHandler([&](const auto*, Aws::Http::HttpResponse* response) {
    if (response->HasHeader("x-guploader-uploadid")) is_google_ = true;
    has_answered_ = true;
    if (headers != nullptr) *headers = response->GetHeaders();
  });
  const RetryLimit& limit = RetryScope::Current();
  Backoff backoff;
  bool redirected = false;
  for (int tries = 1;; ++tries) {
    std::shared_ptr<const Aws::S3::S3Client> client;
    std::string region;
    {
      const absl::MutexLock lock(mutex_);
      client = client_;
      region = settings_.region;
    }
    const std::optional<S3Error> error = send(*client);
    if (!error) {
      limit.on_try(absl::OkStatus());
      return absl::OkStatus();
    }
    const absl::Status status = Failure(*error, what);
    const std::string named = RegionIn(*error);
    const bool redirect = !redirected && !named.empty() && named != region;
    if (!redirect && !absl::IsUnavailable(status)) {
      limit.on_try(absl::OkStatus());
      return status;
    }
    limit.on_try(status);
    if (redirect) {
      redirected = true;
      --tries;
      MoveTo(named);
    } else if (tries == most_tries_ ||
               !backoff.Wait(has_answered_ ? limit.timeout
                                           : std::min(limit.timeout, kFirstAnswerTimeout))) {
      if (tries == 1) return status;
      const absl::Duration elapsed = absl::Trunc(backoff.elapsed(), absl::Milliseconds(100));
      return Failure(*error, what,
                     absl::StrCat("; tried ", tries, " times in ", absl::FormatDuration(elapsed)));
    }
    if (const auto body = request.GetBody()) {
      body->clear();
      body->seekg(0);
    }
  }
}

void S3Connection::MoveTo(const std::string& region) {
  const absl::MutexLock lock(mutex_);
  if (settings_.region == region) return;
  settings_.region = region;
  client_ = std::make_shared<Aws::S3::S3Client>(credentials_, nullptr, settings_);
}

}  // namespace tiepoint
