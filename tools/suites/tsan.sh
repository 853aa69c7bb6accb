# shellcheck shell=bash
# The C++ tests under ThreadSanitizer.
# OpenMPI is not built for it, and a tensor of 4 GB is too slow.
(($# > 0)) || set -- //...
"$ROOT/dev" test cpp --config=tsan --build_tests_only --test_filter='-MpiTest.*:*TwoToThe32*' "$@"
