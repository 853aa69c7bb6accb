# shellcheck shell=bash
use_build
# The generated headers must exist, and the links that give the public ones their prefix.
build //proto:all //client/mpi
quiet=(--ui_event_filters=-info --noshow_progress)
execution_root=$(bazel info "${quiet[@]}" execution_root)
# conda's wrapper around Bazel splits arguments at spaces.
bazel aquery "${quiet[@]}" --output=jsonproto --noinclude_artifacts \
  'mnemonic(CppCompile,deps((//...)except(attr(tags,manual,//...))))' |
  "$BUILD_ENV/bin/python" -E "$ROOT/tools/compile_commands.py" "$execution_root" "$ROOT" "$BUILD_ENV" \
    >"$ROOT/compile_commands.json"
