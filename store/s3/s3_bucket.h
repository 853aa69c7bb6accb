#ifndef TIEPOINT_STORE_S3_S3_BUCKET_H_
#define TIEPOINT_STORE_S3_S3_BUCKET_H_

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "store/s3/bucket.h"

namespace tiepoint {

// `location` is BUCKET[/PREFIX]. Credentials, region and endpoint are found as the AWS SDK does.
absl::StatusOr<std::shared_ptr<Bucket>> OpenS3Bucket(std::string_view location);

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_S3_S3_BUCKET_H_
