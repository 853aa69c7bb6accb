# shellcheck shell=bash
# The demo on real weights, which it downloads, checked by safetensors and transformers.
use_python
python -m pytest "$ROOT/tests/real_models" "$@"
