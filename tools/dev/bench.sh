# shellcheck shell=bash
use_package
build //bench/programs/...
use_minio
# The rows for several hosts start another, inside their own network.
PATH=$PATH:$(environment minio)/bin
DLROVER_PACKAGES=$(environment dlrover)/lib/python3.13/site-packages || exit
JAX_PYTHON=$(environment jax)/bin/python || exit
export DLROVER_PACKAGES JAX_PYTHON
PYTHONPATH=$ROOT:$ROOT/tests/python:$PYTHONPATH python -m bench "$@"
