# shellcheck shell=bash
# Launches, kills and resumes Trainer jobs under DDP and FSDP2.
use_package
pytest_on tests/python/slow/test_killed_trainer.py -- "$@"
