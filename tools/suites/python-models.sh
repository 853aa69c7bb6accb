# shellcheck shell=bash
# Fine-tunes and resumes GPT-2 and RoBERTa, which it downloads (1 GB).
use_package
cd "$ROOT" && python -m pytest -q tests/python/slow/test_real_models.py "$@"
