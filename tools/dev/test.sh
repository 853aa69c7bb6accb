# shellcheck shell=bash
# Each suite is a script in tools/suites.
use_build
if (($# == 0)); then
  "$ROOT/dev" test cpp
  "$ROOT/dev" test chaos --rounds=48
  "$ROOT/dev" test python
  exit
fi
suite=$ROOT/tools/suites/$1.sh
[[ -f $suite ]] || die "no suite named '$1'; there are: $(basename -s .sh "$ROOT"/tools/suites/*.sh | xargs)"
shift
# shellcheck disable=SC1090
source "$suite"
