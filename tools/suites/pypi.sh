# shellcheck shell=bash
# The Python tests on an installed wheel, beside the newest PyTorch from PyPI (several GB).
# --short runs only those that lean on PyTorch's internals. Other arguments go to pytest.
if [[ ${1:-} == --short ]]; then
  set -- tests/python/adapters/test_{devices,distributed,load_hooks,modules,optimizers,overlap}.py "${@:2}"
fi
prefix=$(environment pypi) || exit
installed=$(mktemp -d)
trap 'rm -rf "$installed"' EXIT
# The wheel without its modules for older Pythons, which take minutes to compile.
build //python:native_abi3.so //server:tiepointd //cli:tiepoint
"$BUILD_ENV/bin/python" -E "$ROOT/tools/packaging/package.py" abi3-wheel "$installed"
"$prefix/bin/python" -m pip install --quiet --root-user-action=ignore --no-deps --no-index \
  --target "$installed" "$installed"/*.whl
export PATH=$installed/bin:$prefix/bin:$PATH PYTHONPATH=$installed
cd "$ROOT" && python -m pytest -q "$@"
