#include "base/random_id.h"

#include <sys/random.h>
#include <unistd.h>

#include <string>

#include "absl/log/check.h"
#include "absl/strings/escaping.h"

namespace tiepoint {

std::string RandomId() {
  std::string bytes(16, '\0');
  // A request this small is never cut short.
  CHECK_EQ(TEMP_FAILURE_RETRY(getrandom(bytes.data(), bytes.size(), 0)), std::ssize(bytes));
  return absl::BytesToHexString(bytes);
}

}  // namespace tiepoint
