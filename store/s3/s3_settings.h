#ifndef TIEPOINT_STORE_S3_S3_SETTINGS_H_
#define TIEPOINT_STORE_S3_S3_SETTINGS_H_

#include <string>

namespace tiepoint {

// Settings that the AWS command reads from the environment and the profile, and the SDK for C++
// does not, or not in the same way. The SDK must have been started.

// The file of certificate authorities.
std::string CertificateFile();

// Whether the bucket goes in the host name, and not in the path.
bool UsesVirtualHosts();

// The most tries of one request, or 0 if only time limits them.
int MostTries();

}  // namespace tiepoint

#endif  // TIEPOINT_STORE_S3_S3_SETTINGS_H_
