# shellcheck shell=bash
# Random sequences of saves, kills and rollbacks beside a naive model: FOLDER_COUNT of them in a
# folder, and OTHER_COUNT each on MinIO and through a daemon.
use_package
use_minio
program=(python "$ROOT/tests/python/line/random_lines.py")
"${program[@]}" "$MINIO_DATA/.folder" "${1:-10000}" 1 12
"${program[@]}" "$TIEPOINT_TEST_S3" "${2:-300}" 20001 12
coproc daemon { exec tiepointd --root "$MINIO_DATA/.served" --listen 127.0.0.1:0 2>/dev/null; }
read -r _ _ address <&"${daemon[0]}"
status=0
"${program[@]}" "grpc://$address" "${2:-300}" 30001 12 || status=$?
# shellcheck disable=SC2154
kill "$daemon_PID"
exit "$status"
