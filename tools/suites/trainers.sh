# shellcheck shell=bash
# The stock Trainer beside ours, with PEFT, TRL and sentence-transformers; Lightning; low precision;
# diffusers.
use_package
prefix=$(environment trainers) || exit
export PATH=$prefix/bin:$PATH HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1
pytest_on tests/python/slow/test_{other_trainers,low_precision,lightning,lightning_like_stock,lightning_awkward,lightning_data,lightning_from_memory,diffusers}.py -- "$@"
