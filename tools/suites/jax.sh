# shellcheck shell=bash
# JAX on its CPU devices, with Flax NNX, optax and Orbax.
use_package
prefix=$(environment jax) || exit
# Nothing may ask a cloud's metadata server about TPUs.
export PATH=$prefix/bin:$PATH JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4 TPU_SKIP_MDS_QUERY=1
pytest_on tests/python/slow/test_jax{,_import,_jobs}.py -- "$@"
