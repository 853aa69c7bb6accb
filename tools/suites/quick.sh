# shellcheck shell=bash
# The small C++ tests, and then the fast Python tests in two halves side by side.
(($# == 0)) || die "usage: ./dev test quick"
"$ROOT/dev" test cpp --test_size_filters=small --build_tests_only
use_package
log=$(mktemp) status=0
trap 'rm -f "$log"' EXIT
pytest_on tests/python/{line/test_{divergence,rollback}.py,copying/test_{amend,copy}.py,after_training/test_strip.py,retention} \
  -- >"$log" 2>&1 &
first_half=$!
pytest_on tests/python/{core,watching,adapters/test_{modules,optimizers}.py} \
  --ignore=tests/python/core/test_examples.py -- || status=$?
wait "$first_half" || status=$?
cat "$log"
exit "$status"
