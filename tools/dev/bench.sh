# shellcheck shell=bash
use_package
build //bench/programs:all
use_minio
# The rows for several hosts start another, inside their own network.
PATH=$PATH:$(environment minio)/bin
PYTHONPATH=$ROOT:$ROOT/tests/python:$PYTHONPATH python -m bench "$@"
