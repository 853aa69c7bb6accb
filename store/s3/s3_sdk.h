#ifndef TIEPOINT_STORE_S3_S3_SDK_H_
#define TIEPOINT_STORE_S3_S3_SDK_H_

namespace tiepoint {

// Starts the AWS SDK, once. Every HTTP client that it then makes, also to fetch credentials, uses
// the proxies and the certificate authorities that the AWS command would. A request's handler of
// received headers is called for every answer, even one without a body, and perhaps twice.
void StartAwsSdk();

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_S3_S3_SDK_H_
