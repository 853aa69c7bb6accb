# shellcheck shell=bash
# The Python package on real PyTorch, transformers and accelerate. Arguments go to pytest.
use_package
cd "$ROOT" && python -m pytest -q "$@"
