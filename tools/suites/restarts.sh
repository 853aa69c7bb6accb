# shellcheck shell=bash
# Two torchrun agents that lose a worker or a node, with a folder, a daemon and MinIO as targets.
# Also keepers that fall silent.
use_package
use_minio
pytest_on tests/python/slow/test_restarts.py tests/python/slow/test_silent_keepers.py -- "$@"
