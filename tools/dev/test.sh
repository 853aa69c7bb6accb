# shellcheck shell=bash
# Each suite is a script in tools/suites.
default_suites=(cpp python)

use_build
if (($# == 0)); then
  for suite in "${default_suites[@]}"; do "$ROOT/dev" test "$suite"; done
  exit
fi
suite=$ROOT/tools/suites/$1.sh
[[ -f $suite ]] || die "no suite named '$1'; there are: $(basename -s .sh "$ROOT"/tools/suites/*.sh | xargs)"
shift
# shellcheck disable=SC1090
source "$suite"
