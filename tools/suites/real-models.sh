# shellcheck shell=bash
# Shards, fine-tunes and resumes GPT-2 and RoBERTa, which it downloads (1 GB).
use_package
cd "$ROOT" && python -m pytest -q tests/python/slow/test_{demo,real_models}.py "$@"
