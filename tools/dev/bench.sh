# shellcheck shell=bash
use_package
build //bench:all
use_minio
PYTHONPATH=$ROOT:$PYTHONPATH python -m bench "$@"
