#ifndef TIEPOINT_STORE_S3_S3_GOOGLE_SIGNATURE_H_
#define TIEPOINT_STORE_S3_S3_GOOGLE_SIGNATURE_H_

#include <aws/core/auth/AWSCredentials.h>
#include <aws/core/http/HttpRequest.h>

namespace tiepoint {

// Google Cloud Storage refuses a request that has both x-goog- and x-amz- headers, and Amazon's
// signature needs the latter. This takes a request that the SDK has signed, renames those headers,
// and signs it again with GOOG4-HMAC-SHA256, which takes the same keys.
void SignForGoogle(const Aws::Auth::AWSCredentials& credentials, Aws::Http::HttpRequest& request);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_S3_S3_GOOGLE_SIGNATURE_H_
