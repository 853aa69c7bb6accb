# shellcheck shell=bash
# Runs that earlier releases have stored, and the refusal of their programs. The first use builds them.

# Prints the folder in which that release is built.
release() {
  local number=$1 commit=$2 folder=$CACHE/releases/$2
  if [[ ! -e $folder/.ready ]]; then
    git -C "$ROOT" cat-file -e "$commit^{commit}" 2>/dev/null ||
      die "release $number is commit $commit, which this clone lacks; fetch the whole history (git fetch --unshallow)"
    mkdir -p "$CACHE/releases"
    (
      flock 9
      [[ -e $folder/.ready ]] && exit
      echo "dev: building release $number in $folder"
      rm -rf "$folder" && mkdir "$folder" || exit
      git -C "$ROOT" archive "$commit" | tar -x -C "$folder" || exit
      # Its Bazel server must not keep the lock.
      trap '"$folder/dev" bazel shutdown 9>&-' EXIT
      "$folder/dev" run true 9>&- && touch "$folder/.ready"
    ) >&2 9>"$folder.lock" || die "could not build release $number"
  fi
  echo "$folder"
}

TIEPOINT_TEST_RELEASE_1=$(release 1 c2e5622) || exit
TIEPOINT_TEST_RELEASE_2=$(release 2 53b52ae) || exit
export TIEPOINT_TEST_RELEASE_1 TIEPOINT_TEST_RELEASE_2
use_package
pytest_on tests/python/slow/test_compat.py -- "$@"
