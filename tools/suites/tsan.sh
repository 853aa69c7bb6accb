# shellcheck shell=bash
# The C++ tests under ThreadSanitizer. --short runs only those of snapshots and their rescue.
if [[ ${1:-} == --short ]]; then
  set -- //snapshot:snapshot_test //tests/service:rescue_test "${@:2}"
fi
# OpenMPI is not built for it, and a tensor of 4 GB is too slow.
"$ROOT/dev" test cpp --config=tsan --build_tests_only --test_filter='-MpiTest.*:*TwoToThe32*' "$@"
