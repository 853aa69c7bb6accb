# shellcheck shell=bash
# Every model in transformers' table of conversions that can be built small, beside save_pretrained.
use_package
pytest_on tests/python/slow/test_every_conversion.py -- "$@"
