# shellcheck shell=bash
# Real processes on imitations of NFS and of mounted buckets (tests/mounts). Hosts are network
# namespaces, so this needs what `./dev test hosts` does.
use_package
build //tests/mounts:libmount_double.so || exit
export TIEPOINT_TEST_MOUNT_DOUBLE=$ROOT/bazel-bin/tests/mounts/libmount_double.so
cd "$ROOT" && unshare --map-root-user --net python -m pytest -q tests/python/slow/test_mounts.py "$@"
