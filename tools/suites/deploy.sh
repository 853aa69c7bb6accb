# shellcheck shell=bash
# Checks deploy/ with its own tools, and runs its command lines on loopback. Needs systemd-analyze.
deploy_env=$(environment deploy) || exit
use_package
cd "$ROOT" && PATH=$PATH:$deploy_env/bin python -m pytest -q tests/python/slow/test_deploy.py "$@"
