# shellcheck shell=bash
# DeepSpeed's ZeRO and Megatron Core, on the CPU.
use_package
prefix=$(environment sharders) || exit
export PATH=$prefix/bin:$PATH
pytest_on tests/python/slow/test_{deepspeed,megatron,megatron_training}.py -- "$@"
