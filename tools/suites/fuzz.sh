# shellcheck shell=bash
# Runs the targets of tests/fuzz side by side under libFuzzer, ASan and UBSan. The arguments are the
# seconds (600) and then the targets (all). Corpora, logs and findings are kept in out/fuzz.
seconds=${1:-600} targets=("${@:2}") out=out/fuzz stored=tests/formats/v1
cd "$ROOT" || exit
((${#targets[@]} > 0)) || mapfile -t targets < <(basename -s .cc tests/fuzz/*.cc)
fuzz_env=$(environment fuzz) || exit
build //tests/fuzz

# Bazel has one compiler, so these few files are built by hand, on its libraries. Those are
# GCC's, and Clang names some templates differently since version 18.
sysroot=$(echo "$BUILD_ENV"/*-conda-linux-gnu/sysroot)
clang=("$fuzz_env/bin/clang++" --no-default-config -w -std=c++20 -O1 -gline-tables-only
  -fclang-abi-compat=17
  "--target=$(basename "$(dirname "$sysroot")")" "--gcc-toolchain=$BUILD_ENV" "--sysroot=$sysroot"
  "-fsanitize=address,undefined,fuzzer-no-link" -fno-sanitize-recover=all
  -DNDEBUG -I. -Ibazel-bin/{proto,{client,shard}/_virtual_includes/headers}
  -isystem "$BUILD_ENV/include"
  -include tests/fuzz/as_uninstrumented.h)
mkdir -p "$out/objects"
sources=(bazel-bin/proto/tiepoint/v1/{assembly,common,layout,manifest,notes,value}.pb.cc)
mapfile -t -O "${#sources[@]}" sources < <(
  git ls-files '*.cc' | grep -E '^(base/|shard/|store/(format/|names|storage)|client/run/target|rpc/wire)' | grep -v _test
)
for source in "${sources[@]}" tests/fuzz/*.cc; do
  object=$out/objects/${source//\//-}.o
  if [[ ! -e $object || -n $(find "$source" base client rpc shard store tests/fuzz proto \
    \( -name '*.h' -o -name '*.proto' -o -path "$source" \) -newer "$object") ]]; then
    echo "$source -o $object"
  fi
done | xargs -r -L 1 -P "$(nproc)" "${clang[@]}" -c
objects=()
for source in "${sources[@]}"; do objects+=("$out/objects/${source//\//-}.o"); done
read -ra libraries < <(PKG_CONFIG_PATH=$BUILD_ENV/lib/pkgconfig pkg-config --libs protobuf libisal)

mkdir -p "$out"/corpus/{declarations,manifest,names,safetensors}
for file in "$stored"/*.safetensors; do tr -d ' ' <"$file" >"$out/corpus/safetensors/${file##*/}"; done
for file in tiepoint.json state/{table.pb,values.pb,per_rank.bin}; do
  cat "$stored/$file" && printf '<->'
done >"$out/corpus/manifest/stored"
{ printf '\3' && cat "$stored/state/values.pb"; } >"$out/corpus/declarations/values"
printf 'grpcs://[::1]:7461/run' >"$out/corpus/names/target"

runs=() failed=0
for target in "${targets[@]}"; do
  "${clang[@]}" -fsanitize=fuzzer "$out/objects/tests-fuzz-$target.cc.o" "${objects[@]}" \
    "${libraries[@]}" "-Wl,-rpath,$BUILD_ENV/lib" -o "$out/$target"
  "$out/$target" -max_total_time="$seconds" -timeout=20 -artifact_prefix="$out/$target-" \
    "$out/corpus/$target" 2>"$out/$target.log" &
  runs+=($!)
done
for i in "${!runs[@]}"; do
  if wait "${runs[i]}"; then
    echo "${targets[i]}: $(tail -n 1 "$out/${targets[i]}.log")"
  else
    failed=1
    tail -n 40 "$out/${targets[i]}.log"
  fi
done
exit "$failed"
