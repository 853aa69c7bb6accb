#ifndef TIEPOINT_STORE_S3_S3_CONNECTION_H_
#define TIEPOINT_STORE_S3_S3_CONNECTION_H_

#include <aws/core/AmazonWebServiceRequest.h>
#include <aws/core/auth/AWSCredentialsProvider.h>
#include <aws/s3/S3Client.h>
#include <aws/s3/S3Errors.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/status_macros.h"

namespace tiepoint {

// Sends the SDK's requests about one bucket. It follows the bucket to its region, and repeats a
// request that fails for now, within the thread's RetryScope. Threads may share it.
class S3Connection {
 public:
  S3Connection();

  // Failures are those of Bucket, and read "cannot WHAT: why". Sets `headers`, if that is given, to
  // those of the answer.
  template <typename Request, typename Result>
  absl::StatusOr<Result> Send(
      Aws::Utils::Outcome<Result, Aws::S3::S3Error> (Aws::S3::S3Client::*call)(const Request&)
          const,
      Request request, std::string_view what, Aws::Http::HeaderValueCollection* headers = nullptr) {
    std::optional<Result> result;
    TP_RETURN_IF_ERROR(Repeat(request, what, headers, [&](const Aws::S3::S3Client& client) {
      auto outcome = (client.*call)(request);
      if (!outcome.IsSuccess()) return std::optional(outcome.GetError());
      result.emplace(outcome.GetResultWithOwnership());
      return std::optional<Aws::S3::S3Error>();
    }));
    return *std::move(result);
  }

  // Whether the store has ever answered, and whether the answers are Google Cloud Storage's.
  bool has_answered() const { return has_answered_; }
  bool is_google() const { return is_google_; }

  // Adds an x-goog- header, and has the request signed as that demands.
  void AddGoogleHeader(Aws::AmazonWebServiceRequest& request, const std::string& name,
                       const std::string& value) const;

 private:
  using Try = absl::FunctionRef<std::optional<Aws::S3::S3Error>(const Aws::S3::S3Client&)>;

  absl::Status Repeat(Aws::AmazonWebServiceRequest& request, std::string_view what,
                      Aws::Http::HeaderValueCollection* headers, Try send);
  void MoveTo(const std::string& region);

  int most_tries_ = 0;
  std::shared_ptr<Aws::Auth::AWSCredentialsProvider> credentials_;
  std::atomic<bool> has_answered_ = false;
  std::atomic<bool> is_google_ = false;
  absl::Mutex mutex_;
  Aws::S3::S3ClientConfiguration settings_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<const Aws::S3::S3Client> client_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_S3_S3_CONNECTION_H_
