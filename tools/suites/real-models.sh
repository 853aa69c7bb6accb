# shellcheck shell=bash
# Shards, fine-tunes, resumes, imports and exports GPT-2, RoBERTa and T5, which it downloads (1.3 GB).
use_package
pytest_on tests/python/slow/test_{demo,real_models,real_conversions}.py -- "$@"
