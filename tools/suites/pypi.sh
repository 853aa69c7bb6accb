# shellcheck shell=bash
# The Python tests on an installed wheel, beside the newest PyTorch from PyPI (several GB).
# --short runs only those that lean on PyTorch's internals. Other arguments go to pytest.
if [[ ${1:-} == --short ]]; then
  set -- tests/python/adapters/test_{devices,distributed,load_hooks,modules,optimizers,overlap}.py "${@:2}"
fi
prefix=$(environment pypi) || exit
installed=$(mktemp -d)
trap 'rm -rf "$installed"' EXIT
use_wheel "$prefix" "$installed"
cd "$ROOT" && python -m pytest -q "$@"
