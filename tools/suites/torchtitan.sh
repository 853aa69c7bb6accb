# shellcheck shell=bash
# torchtitan's own trainer on the CPU, and the state dict adapter of each of its models.
use_package
prefix=$(environment torchtitan) || exit
# Its data is a local file, and nothing is to be reported anywhere.
export PATH=$prefix/bin:$PATH HF_HUB_OFFLINE=1 HF_DATASETS_OFFLINE=1 WANDB_MODE=disabled
pytest_on tests/python/slow/test_torchtitan{,_adapters}.py -- "$@"
