# shellcheck shell=bash
# PaddlePaddle and PaddleNLP, without PyTorch.
use_package
prefix=$(environment paddle) || exit
export PATH=$prefix/bin:$PATH
cd "$ROOT" && python -m pytest -q tests/python/slow/test_paddle{,nlp}.py "$@"
