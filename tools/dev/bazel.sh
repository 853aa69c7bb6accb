# shellcheck shell=bash
use_build
bazel "$@"
