# shellcheck shell=bash
# The C++ and MPI tests. Arguments go to `bazel test`.
mpi_settings=()
for name in "${!OMPI_@}" "${!PRTE_@}"; do mpi_settings+=("--test_env=$name"); done
(($# > 0)) || set -- //...
bazel test --test_tag_filters=-s3 "${mpi_settings[@]}" "$@"
