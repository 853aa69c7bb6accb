# shellcheck shell=bash
# The page of `tiepoint ui` in a real Chromium, which can reach no network but loopback. --short
# leaves out the large run. Other arguments go to pytest.
if [[ ${1:-} == --short ]]; then
  set -- -k 'not large' "${@:2}"
fi
use_package
PATH=$(environment browser)/bin:$PATH
pytest_in_testbed chromium -- tests/page "$@"
