# shellcheck shell=bash
# The Trainer, accelerate and DCP on the oldest supported releases, beside torchdata.
use_package
prefix=$(environment transformers4) || exit
export PATH=$prefix/bin:$PATH
pytest_on tests/python/adapters/test_{trainer,like_the_stock_trainer,accelerate,dcp}.py \
  tests/python/slow/test_{killed_trainer,trainer_data,tp_plans,transformers4}.py -- "$@"
