# shellcheck shell=bash
# The GPU checks on an installed wheel, beside PyPI's PyTorch. Without a GPU it runs those that a
# CPU can. Arguments go to pytest.
set -- -s -rs tests/gpu/test_gpu.py "$@"
# shellcheck source=tools/suites/pypi.sh
source "$ROOT/tools/suites/pypi.sh"
