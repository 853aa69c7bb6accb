# shellcheck shell=bash
# Functions that the commands of ./dev share. ROOT is the checkout.

CACHE=${TIEPOINT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tiepoint}

die() {
  echo "dev: $*" >&2
  exit 1
}

# Prints the folder of the environment tools/env/NAME.yml, which it creates on first use.
# The folder is named for its files' hash, so clones share it and a changed pin gets a new one.
environment() {
  local name=$1 spec=$ROOT/tools/env/$1 prefix installer
  prefix=$CACHE/env/$name-$(cat "$spec".* | sha256sum | cut -c1-12)
  if [[ ! -e $prefix/.ready ]]; then
    installer=$(type -P micromamba || type -P mamba || type -P conda) ||
      die "install micromamba, mamba or conda, and put it on the PATH"
    mkdir -p "$CACHE/env"
    (
      flock 9
      [[ -e $prefix/.ready ]] && exit
      echo "dev: creating the $name environment in $prefix"
      rm -rf "$prefix"
      # What we ship must run on RHEL 8. This picks such a sysroot and libraries on any architecture.
      [[ $name == build ]] && export CONDA_OVERRIDE_GLIBC=2.28
      "$installer" env create --yes --quiet --prefix "$prefix" --file "$spec.yml" || exit
      if [[ -f $spec.txt ]]; then
        # Python compiles the few modules that are imported, unless it may not write them.
        "$prefix/bin/python" -m pip install --quiet --root-user-action=ignore --no-cache-dir \
          --no-compile ${PYTHONDONTWRITEBYTECODE:+--compile} -r "$spec.txt" || exit
      fi
      touch "$prefix/.ready"
    ) >&2 9>"$prefix.lock" || die "could not create the $name environment"
  fi
  echo "$prefix"
}

# Each use_* function puts one environment first on the PATH.
use_build() {
  BUILD_ENV=$(environment build) || exit
  export BUILD_ENV PATH=$BUILD_ENV/bin:$PATH
  # One host, perhaps with fewer cores than ranks, perhaps as root in a container.
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm OMPI_MCA_mpi_yield_when_idle=1
  export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe PRTE_MCA_hwloc_default_binding_policy=none
}

use_python() {
  PYTHON_ENV=$(environment python) || exit
  export PYTHON_ENV PATH=$PYTHON_ENV/bin:$PATH
}

use_lint() {
  LINT_ENV=$(environment lint) || exit
  export LINT_ENV PATH=$LINT_ENV/bin:$PATH
}

# Starts MinIO on loopback until this shell exits, and points the AWS libraries at it and at nothing
# else. TIEPOINT_TEST_S3 is an empty bucket. After use_build.
use_minio() {
  local prefix port name
  prefix=$(environment minio) || exit
  MINIO_DATA=$(mktemp -d)
  mkdir "$MINIO_DATA/checkpoints"
  port=$(python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
  for name in "${!AWS_@}"; do unset "$name"; done
  export AWS_ENDPOINT_URL=http://127.0.0.1:$port AWS_REGION=us-east-1 AWS_EC2_METADATA_DISABLED=true
  export AWS_ACCESS_KEY_ID=tiepoint AWS_SECRET_ACCESS_KEY=secret-$RANDOM$RANDOM
  export AWS_CONFIG_FILE=/dev/null AWS_SHARED_CREDENTIALS_FILE=/dev/null
  export TIEPOINT_TEST_S3=s3://checkpoints no_proxy=127.0.0.1${no_proxy:+,$no_proxy}
  MINIO_UPDATE=off MINIO_BROWSER=off MINIO_CI_CD=1 MINIO_ROOT_USER=$AWS_ACCESS_KEY_ID \
    MINIO_ROOT_PASSWORD=$AWS_SECRET_ACCESS_KEY "$prefix/bin/minio" server --quiet \
    --certs-dir "$MINIO_DATA/.certs" --address "127.0.0.1:$port" "$MINIO_DATA" >&2 &
  MINIO_PID=$!
  trap 'kill "$MINIO_PID"; wait "$MINIO_PID" || true; rm -rf "$MINIO_DATA"' EXIT
  for _ in {1..300}; do
    python -c 'import sys, urllib.request; urllib.request.urlopen(sys.argv[1])' \
      "$AWS_ENDPOINT_URL/minio/health/cluster" 2>/dev/null && return
    sleep 0.1
  done
  die "MinIO did not start"
}

# Bazel in the checkout, after use_build. The PATH is fixed so that every caller hits one cache.
bazel() {
  local command=$1 path=$BUILD_ENV/bin:/usr/bin:/bin options=()
  shift
  case $command in
    build | test | run | aquery | cquery | info)
      options=(--disk_cache="$CACHE/disk" --action_env=PATH="$path" --host_action_env=PATH="$path")
      ;;
  esac
  (
    cd "$ROOT" &&
      PATH=$path CC=$BUILD_ENV/bin/gcc JAVA_HOME=$BUILD_ENV/lib/jvm PKG_CONFIG_PATH=$BUILD_ENV/lib/pkgconfig \
        command bazel "$command" "${options[@]}" "$@"
  )
}

# Builds targets, and says nothing unless that fails or is slow.
build() {
  bazel build --ui_event_filters=-info --show_result=0 --show_progress_rate_limit=5 "$@" >&2
}

# Builds everything and puts it beside the package's sources, linked as it is in the wheel. After
# this, tiepointd, tiepoint, mpirun, torchrun and a Python that imports tiepoint are on the PATH.
use_package() {
  use_build
  build //python:native_abi3.so //server:tiepointd //cli:tiepoint || exit
  flock "$ROOT/tools/packaging" "$BUILD_ENV/bin/python" -E "$ROOT/tools/packaging/package.py" develop || exit
  use_python
  export PATH=$ROOT/python/tiepoint/_bin:$PATH PYTHONPATH=$ROOT/python${PYTHONPATH:+:$PYTHONPATH}
}

# usage: use_wheel ENVIRONMENT FOLDER
# Installs the wheel into FOLDER, and puts that and the environment on the paths. It leaves out the
# modules for older Pythons, which take minutes to compile. After use_build.
use_wheel() {
  build //python:native_abi3.so //server:tiepointd //cli:tiepoint
  "$BUILD_ENV/bin/python" -E "$ROOT/tools/packaging/package.py" abi3-wheel "$2"
  "$1/bin/python" -m pip install --quiet --root-user-action=ignore --no-deps --no-index \
    --target "$2" "$2"/*.whl
  export PATH=$2/bin:$1/bin:$PATH PYTHONPATH=$2
}
