# shellcheck shell=bash
# The C++ tests under AddressSanitizer, LeakSanitizer and UndefinedBehaviorSanitizer.
# OpenMPI is not built for it, and a tensor of 4 GB is too slow.
"$ROOT/dev" test cpp --config=asan --build_tests_only --test_filter='-MpiTest.*:*TwoToThe32*' \
  "--test_env=LSAN_OPTIONS=print_suppressions=0:suppressions=$ROOT/tools/suites/asan.supp" "$@"
