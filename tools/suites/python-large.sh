# shellcheck shell=bash
# A tensor of more than 2^32 elements through Python. Needs 5 GB each of memory and disk.
use_package
pytest_on tests/python/slow/test_large.py -- "$@"
