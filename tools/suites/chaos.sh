# shellcheck shell=bash
# Real processes under random faults. Arguments go to tests/chaos/main.cc, such as --rounds=1000.
build //server:tiepointd //tests/chaos
cd "$ROOT/bazel-bin" || exit
if unshare --map-root-user --mount true 2>/dev/null; then
  unshare --map-root-user --mount tests/chaos/chaos --mount "$@"
else
  echo "dev: mount namespaces are not allowed here, so no disk will be filled" >&2
  tests/chaos/chaos "$@"
fi
