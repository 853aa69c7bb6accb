# shellcheck shell=bash
use_package
build //bench:all
PYTHONPATH=$ROOT:$PYTHONPATH exec python -m bench "$@"
