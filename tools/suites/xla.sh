# shellcheck shell=bash
# PyTorch/XLA on its CPU device. Its extension module needs the environment's libpython.
use_package
prefix=$(environment xla) || exit
export PATH=$prefix/bin:$PATH LD_LIBRARY_PATH=$prefix/lib PJRT_DEVICE=CPU
# Nothing may ask a cloud's metadata server about TPUs.
export TPU_SKIP_MDS_QUERY=1
pytest_on tests/python/slow/test_xla.py -- "$@"
