# shellcheck shell=bash
# Every model in transformers' table of conversions that can be built small, beside save_pretrained.
use_package
cd "$ROOT" && python -m pytest -q tests/python/slow/test_every_conversion.py "$@"
