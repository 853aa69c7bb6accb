# shellcheck shell=bash
[[ $# == 0 || $* == --fix ]] || die "usage: ./dev lint [--fix]"
FIX=$#
use_build
use_python
use_lint
cd "$ROOT" || exit
tracked() { git ls-files -z --cached --others --exclude-standard -- "$@"; }

if ((FIX)); then
  tracked '*.cc' '*.h' | xargs -0 clang-format -i
  tracked '*BUILD' '*WORKSPACE' '*.bzl' | xargs -0 buildifier
  buf format --write proto
fi
tracked '*.cc' '*.h' | xargs -0 clang-format --dry-run --Werror
# The native C++ rules are used on purpose: see tools/bazel/stand_ins/README.md.
tracked '*BUILD' '*WORKSPACE' '*.bzl' |
  xargs -0 buildifier --mode=check --lint=warn \
    --warnings=-native-cc-binary,-native-cc-common,-native-cc-info,-native-cc-library,-native-cc-test,-native-cc-toolchain,-native-cc-toolchain-suite
buf format --diff --exit-code proto
buf lint proto
# Each image holds what one release has promised to keep: the stored schemas and the admin RPC.
for image in proto/released/*.binpb; do buf breaking proto --against "$image"; done
tracked dev .ci/run '*.sh' | xargs -0 shellcheck --external-sources
# shellcheck source=tools/lint/python.sh
source tools/lint/python.sh

./dev compile-commands
# shellcheck source=tools/lint/tidy.sh
source tools/lint/tidy.sh
echo "lint: clean"
