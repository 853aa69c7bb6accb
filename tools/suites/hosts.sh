# shellcheck shell=bash
# Ranks and writers on several hosts, which are network namespaces. Needs iproute2, and a kernel
# that lets users make namespaces.
use_package
cd "$ROOT" && unshare --map-root-user --net python -m pytest -q tests/python/slow/test_hosts.py "$@"
