# shellcheck shell=bash
# The GPU tests on a stand-in for CUDA, under PyPI's PyTorch. --short leaves the slow ones out.
# Other arguments go to pytest.
if [[ ${1:-} == --short ]]; then
  set -- -m "not slow" "${@:2}"
fi
build //tests/gpu/stand_in:libcuda.so.1
use_package
prefix=$(environment pypi) || exit
export TIEPOINT_TEST_CUDA=$ROOT/bazel-bin/tests/gpu/stand_in/libcuda.so.1
export PYTHONPATH=$ROOT/tests/gpu/stand_in:$PYTHONPATH OMP_NUM_THREADS=1
export PATH=$prefix/bin:$PATH
pytest_on tests/gpu -- "$@"
[[ " $*" != *" tests/"* && " $*" != *" -k"* ]] || exit 0
added=$(mktemp -d)
trap 'rm -rf "$added"' EXIT
python -m pip install --quiet --root-user-action=ignore --no-deps --no-compile --target "$added" \
  "$(grep '^torchao==' "$ROOT/tools/env/trainers.txt")"
PYTHONPATH=$added:$PYTHONPATH pytest_on tests/gpu/with_torchao.py -- "$@"
