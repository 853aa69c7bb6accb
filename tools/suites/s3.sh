# shellcheck shell=bash
# The storage, fault, chaos and Python tests on a MinIO server, which it starts on loopback.
use_package
build //store:store_test //tests:s3_test //tests/chaos
use_minio
cd "$ROOT/bazel-bin" || exit
store/store_test --gtest_brief=1
GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=0 tests/s3_test --gtest_brief=1 &
first_half=$!
GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=1 tests/s3_test --gtest_brief=1
wait "$first_half"
tests/chaos/chaos --bucket="$TIEPOINT_TEST_S3" --rounds=60 --lanes=4
cd "$ROOT" && python -m pytest -q tests/python/slow/test_s3.py "$@"
