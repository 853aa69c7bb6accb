# shellcheck shell=bash
# Two torchrun agents that lose a worker or a node, with a folder, a daemon and MinIO as targets.
use_package
use_minio
pytest_on tests/python/slow/test_restarts.py -- "$@"
