# shellcheck shell=bash
# The storage, fault, chaos and Python tests on a MinIO server, which it starts on loopback, and on
# the stores that tests/python/s3_proxy makes of it. --short leaves out what takes minutes.
short=false
if [[ ${1:-} == --short ]]; then
  short=true
  shift
fi
use_package
build //store:store_test //tests/s3:s3_test //tests/chaos
use_minio
cd "$ROOT/bazel-bin" || exit

# Runs the tests that the filter selects in shards, behind the words that follow it. Each shard
# spends much of its time waiting for the store.
s3_test() {
  seq 0 3 | GTEST_TOTAL_SHARDS=4 xargs -P 4 -I % env GTEST_SHARD_INDEX=% \
    "${@:2}" tests/s3/s3_test --gtest_brief=1 "--gtest_filter=$1"
}

# Runs them on one of the proxy's stores, with any further options of the proxy.
s3_test_on() {
  echo "store: $1 ${*:3}"
  s3_test "$2" env PYTHONPATH="$ROOT/tests/python" python -m s3_proxy --store="$1" "${@:3}"
}

store/store_test --gtest_brief=1
if $short; then
  s3_test_on plain 'S3ClientTest.*:-*AnyAnswer'
  s3_test 'S3Test.*:S3ServiceTest.*:*AFailureOfAnyCall*/2:-*Frozen*'
  for store in google express; do s3_test_on "$store" 'S3Test.*:-*Frozen*:*Race*:*Probe*'; done
  cd "$ROOT" && python -m pytest -q tests/python/slow/test_s3_stores.py -k 'not a_minute' "$@"
  exit
fi
# These mostly sleep.
(cd "$ROOT" && python -m pytest -q tests/python/slow/test_s3{,_stores}.py "$@") &
python_tests=$!
status=0
s3_test_on plain 'S3ClientTest.*' || status=$?
s3_test '-S3ClientTest.*' || status=$?
for store in google express; do s3_test_on "$store" '-S3ClientTest.*' || status=$?; done
# Each way of addressing shares a pass with a store that is addressed so.
s3_test_on r2 '-S3ClientTest.*' --switches='{"addressing": "path"}' || status=$?
s3_test_on redirect '-S3ClientTest.*' --switches='{"addressing": "virtual"}' || status=$?
wait "$python_tests" || status=$?
tests/chaos/chaos --bucket="$TIEPOINT_TEST_S3" --rounds=60 --lanes=4
exit "$status"
