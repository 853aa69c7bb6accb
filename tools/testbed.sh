# shellcheck shell=bash
# For the suites and benchmarks that run real schedulers and file systems. They need Debian 12 and
# root. Nothing is installed on the machine, and nothing that they start can reach a network.

# Prints a folder that holds the unpacked packages of tools/debian/NAME.txt, with those of their
# dependencies that this machine lacks. It creates the folder on first use.
debian_packages() {
  local list=$ROOT/tools/debian/$1.txt prefix folder package
  prefix=$CACHE/debian/$1-$({ cat "$list" && dpkg-query --show; } | sha256sum | cut -c1-12)
  mkdir -p "$CACHE/debian"
  (
    flock 9
    [[ -e $prefix/.ready ]] && exit
    echo "dev: unpacking the $1 packages in $prefix"
    rm -rf "$prefix"
    mkdir -p "$prefix"/apt/{archives,lists}/partial
    for folder in bin sbin lib; do
      mkdir -p "$prefix/usr/$folder" && ln -s "usr/$folder" "$prefix/$folder"
    done
    apt=(apt-get -qq -o Dir::State::Lists="$prefix/apt/lists" -o Debug::NoLocking=true
      -o Dir::Cache::archives="$prefix/apt/archives" -o APT::Sandbox::User=root)
    "${apt[@]}" update || exit
    xargs "${apt[@]}" install --yes --download-only --reinstall --no-install-recommends <"$list" || exit
    for package in "$prefix"/apt/archives/*.deb; do
      dpkg --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$prefix" || exit
    done
    # A kernel's package leaves this to its installation.
    for folder in "$prefix"/lib/modules/*/kernel; do
      [[ ! -d $folder ]] || (exec -a depmod "$prefix/bin/kmod" -b "$prefix" "$(basename "${folder%/*}")") || exit
    done
    rm -rf "$prefix/apt"
    touch "$prefix/.ready"
  ) >&2 9>"$prefix.lock" || die "could not fetch the $1 packages"
  echo "$prefix"
}

# usage: in_testbed NAME... -- COMMAND...
# Runs the command in namespaces of its own, where those lists of packages lie over /usr. All that it
# starts ends with it. TIEPOINT_TEST_PACKAGES has their folders, with colons between them.
in_testbed() {
  local folders='' layers=''
  ((EUID == 0)) || die "this suite needs root"
  while [[ $1 != -- ]]; do
    folders+=${folders:+:}$(debian_packages "$1") || exit
    layers+=${folders##*:}/usr:
    shift
  done
  shift
  # The shell stays as the first process, to collect the daemons' orphans.
  # shellcheck disable=SC2016
  cd "$ROOT" && TIEPOINT_TEST_PACKAGES=$folders AWS_EC2_METADATA_DISABLED=true \
    unshare --net --mount --uts --pid --fork --kill-child --mount-proc bash -c '
      mount -t overlay overlay -o "ro,lowerdir=$0/usr" /usr && ip link set lo up && "$@"
      exit' "$layers" "$@"
}

# usage: pytest_in_testbed NAME... -- ARGUMENT...
pytest_in_testbed() {
  local names=()
  while [[ $1 != -- ]]; do names+=("$1") && shift; done
  in_testbed "${names[@]}" -- python -m pytest -q "${@:2}"
}
