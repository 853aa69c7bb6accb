# shellcheck shell=bash
(($# <= 1)) || die "usage: ./dev demo [MODEL_FOLDER]"
name=small model=()
if (($# == 1)); then
  [[ -d $1 ]] || die "there is no folder '$1'"
  name=$(basename "$(realpath "$1")") model=(--model "$1")
fi

use_build
build //cli:tiepoint //examples:demo //server:tiepointd
bin=$ROOT/bazel-bin runs=$ROOT/out

coproc daemon { exec "$bin/server/tiepointd" --root "$runs" --listen 127.0.0.1:0; }
# shellcheck disable=SC2064,SC2154
trap "kill $daemon_PID; wait" EXIT
read -r _ _ address <&"${daemon[0]}"
run=grpc://$address/demo

echo "== 4 MPI ranks save through tiepointd on $address: rows, columns, flat ranges, a tie, an empty rank"
mpirun -n 4 "$bin/examples/demo" save "$run" "$name" "${model[@]}"
echo "== tiepoint ls $run"
"$bin/cli/tiepoint" ls "$run"
echo "== 3 ranks load it, cut in other ways"
mpirun -n 3 "$bin/examples/demo" load "$run" "$name" "${model[@]}"
echo "== The checkpoint is in $runs/demo/$name"
ls -1 "$runs/demo/$name"
