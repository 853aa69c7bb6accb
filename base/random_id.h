#ifndef TIEPOINT_BASE_RANDOM_ID_H_
#define TIEPOINT_BASE_RANDOM_ID_H_

#include <string>

namespace tiepoint {

// 128 bits from the kernel's random source, as hex digits. Fit to be a secret.
std::string RandomId();

}  // namespace tiepoint

#endif  // TIEPOINT_BASE_RANDOM_ID_H_
