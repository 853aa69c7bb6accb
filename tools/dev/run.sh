# shellcheck shell=bash
(($# > 0)) || die "usage: ./dev run COMMAND [ARGUMENT...]"
use_package
exec "$@"
