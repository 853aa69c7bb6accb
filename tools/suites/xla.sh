# shellcheck shell=bash
# PyTorch/XLA on its CPU device. Its extension module needs the environment's libpython.
use_package
prefix=$(environment xla) || exit
export PATH=$prefix/bin:$PATH LD_LIBRARY_PATH=$prefix/lib PJRT_DEVICE=CPU
cd "$ROOT" && python -m pytest -q tests/python/slow/test_xla.py "$@"
