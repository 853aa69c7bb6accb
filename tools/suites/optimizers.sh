# shellcheck shell=bash
# Every optimizer of PyTorch, timm and pytorch_optimizer, and 2,000 random modules, beside torch.save.
use_package
prefix=$(environment optimizers) || exit
# Some optimizers would compile their steps, which takes minutes.
export PATH=$prefix/bin:$PATH TORCHDYNAMO_DISABLE=1 TIEPOINT_TEST_MODULES=2000
pytest_on tests/python/slow/test_every_optimizer.py tests/python/adapters/test_random_modules.py -- "$@"
