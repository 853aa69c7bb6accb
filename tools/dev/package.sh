# shellcheck shell=bash
# With no argument, writes the wheel and the tarball to dist/. pip asks for `wheel FOLDER`.
(($# == 0)) || [[ $# == 2 && $1 == wheel ]] || die "usage: ./dev package [wheel FOLDER]"
use_build
PYTHON310_ENV=$(environment python310) || exit
PYTHON311_ENV=$(environment python311) || exit
export PYTHON310_ENV PYTHON311_ENV
package() { "$BUILD_ENV/bin/python" -E "$ROOT/tools/packaging/package.py" "$@"; }

build //python:native_{abi3,310,311}.so //server:tiepointd //cli:tiepoint
package wheel "${2:-$ROOT/dist}"
if (($# == 0)); then
  build //tools/packaging:libtiepoint.so
  package tarball "$ROOT/dist"
fi
