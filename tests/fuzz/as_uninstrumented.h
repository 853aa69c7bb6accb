// Abseil and protobuf lay their objects out differently under ASan, and the libraries that we link
// were built without it. This comes before every file of the fuzzers' build.

#ifndef TIEPOINT_TESTS_FUZZ_AS_UNINSTRUMENTED_H_
#define TIEPOINT_TESTS_FUZZ_AS_UNINSTRUMENTED_H_

#include "absl/base/config.h"

#undef ABSL_HAVE_ADDRESS_SANITIZER

#endif  // TIEPOINT_TESTS_FUZZ_AS_UNINSTRUMENTED_H_
