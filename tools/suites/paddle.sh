# shellcheck shell=bash
# PaddlePaddle and PaddleNLP, without PyTorch.
use_package
prefix=$(environment paddle) || exit
export PATH=$prefix/bin:$PATH
pytest_on tests/python/slow/test_paddle{,nlp}.py -- "$@"
