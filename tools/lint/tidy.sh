# shellcheck shell=bash
# clang-tidy on every C++ source, after `./dev compile-commands`.
sysroot=$(echo "$BUILD_ENV"/*-conda-linux-gnu/sysroot)
precompiled=$(mktemp)
trap 'rm -f "$precompiled"' EXIT
# A precompiled header serves only files that have the same settings.
settings=(-O0 -U_FORTIFY_SOURCE -fvisibility=default)
clang --no-default-config -w -std=c++20 -DNDEBUG -fPIC -fstack-protector "${settings[@]}" \
  "--target=$(basename "$(dirname "$sysroot")")" "--gcc-toolchain=$BUILD_ENV" "--sysroot=$sysroot" \
  -isystem "$BUILD_ENV/include" -isystem bazel-bin/proto -fpch-instantiate-templates \
  -x c++-header tools/lint/common_headers.h -o "$precompiled"
settings+=(-include-pch "$precompiled")
# tools/tsan redefines other libraries' functions, with GCC's headers.
tracked '*.cc' ':!tools/tsan' |
  python tools/lint/tidy.py "$CACHE/tidy" "${TIDY_PASSED:-}" --quiet -p . "${settings[@]/#/--extra-arg=}"
