# shellcheck shell=bash
use_package
build //bench:all
use_minio
PYTHONPATH=$ROOT:$ROOT/tests/python:$PYTHONPATH python -m bench "$@"
