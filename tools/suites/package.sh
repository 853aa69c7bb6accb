# shellcheck shell=bash
# Installs the wheel and the tarball outside the checkout, and uses them with the system's Python
# and compiler. Downloads PyPI's torch and grpcio (several GB).
SYSTEM_PATH=${PATH#"$BUILD_ENV/bin:"}
PATH=$SYSTEM_PATH "$ROOT/dev" package
PYTHON310_ENV=$(environment python310) || exit
export SYSTEM_PATH PYTHON310_ENV
use_package
pytest_on tests/python/slow/test_package.py -- "$@"
