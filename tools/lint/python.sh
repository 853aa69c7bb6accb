# shellcheck shell=bash
(
  cd "$ROOT" || exit
  if [[ ${FIX:-} == 1 ]]; then
    ruff check --quiet --fix-only . && ruff format --quiet . || exit
  fi
  ruff format --check --quiet . && ruff check --quiet . && mypy --no-error-summary &&
    python tools/lint/imports.py
)
