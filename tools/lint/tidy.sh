# shellcheck shell=bash
# clang-tidy on every C++ source, after `./dev compile-commands`.
sysroot=$(echo "$BUILD_ENV"/*-conda-linux-gnu/sysroot)
precompiled=$(mktemp -d)
trap 'rm -rf "$precompiled"' EXIT
# A precompiled header serves only files that have the same settings.
settings=(-O0 -U_FORTIFY_SOURCE -fvisibility=default)
flags=(--no-default-config -std=c++20 -DNDEBUG -fPIC -fstack-protector
  "--target=$(basename "$(dirname "$sysroot")")" "--gcc-toolchain=$BUILD_ENV" "--sysroot=$sysroot"
  -isystem "$BUILD_ENV/include" -isystem bazel-bin/proto)
precompile() {
  clang -w "${flags[@]}" "${settings[@]}" -fpch-instantiate-templates \
    -x c++-header "tools/lint/$1_headers.h" -o "$precompiled/$1" "${@:2}"
}
precompile standard
precompile common -include-pch "$precompiled/standard" -Xclang -skip-function-bodies
settings+=(-include-pch "$precompiled/common")
arguments=(--quiet -p . "${settings[@]/#/--extra-arg=}")

findings=$(clang-tidy "${arguments[@]}" tools/lint/planted_faults.cc -- "${flags[@]}" 2>&1) || true
sed -n 's|.*// expect: ||p' tools/lint/planted_faults.cc | while read -r check; do
  [[ $findings == *"[$check"* ]] || die "clang-tidy has missed a planted $check: $findings"
done

# tools/tsan redefines other libraries' functions, with GCC's headers.
tracked '*.cc' ':!tools/lint' ':!tools/tsan' | python tools/lint/tidy.py "$CACHE/tidy" "${arguments[@]}"
