# shellcheck shell=bash
# This tree's programs with those of release 1, and with its runs. The first use builds that release.
commit=c2e5622
release=$CACHE/releases/$commit
if [[ ! -e $release/.ready ]]; then
  git -C "$ROOT" cat-file -e "$commit^{commit}" 2>/dev/null ||
    die "release 1 is commit $commit, which this clone lacks; fetch the whole history (git fetch --unshallow)"
  mkdir -p "$CACHE/releases"
  (
    flock 9
    [[ -e $release/.ready ]] && exit
    echo "dev: building release 1 in $release"
    rm -rf "$release" && mkdir "$release" || exit
    git -C "$ROOT" archive "$commit" | tar -x -C "$release" || exit
    # Its Bazel server must not keep the lock.
    trap '"$release/dev" bazel shutdown 9>&-' EXIT
    "$release/dev" run true 9>&- && touch "$release/.ready"
  ) >&2 9>"$release.lock" || die "could not build release 1"
fi
use_package
export TIEPOINT_TEST_RELEASE_1=$release
cd "$ROOT" && python -m pytest -q tests/python/slow/test_compat.py "$@"
