# shellcheck shell=bash
# Models, their published names and the Trainer on the first release of transformers 5.
use_package
prefix=$(environment transformers5) || exit
export PATH=$prefix/bin:$PATH
pytest_on tests/python/adapters/test_{transformers,published_names,trainer,like_the_stock_trainer}.py \
  tests/python/slow/test_{trainer_data,tp_plans}.py -- "$@"

# The next release is the first whose tp_plan gives plain shards.
if (($# == 0)); then
  next=$(mktemp -d)
  trap 'rm -rf "$next"' EXIT
  python -m pip install --quiet --root-user-action=ignore --no-deps --target "$next" transformers==5.1.0
  PYTHONPATH=$next:$PYTHONPATH pytest_on tests/python/slow/test_tp_plans.py --
fi
