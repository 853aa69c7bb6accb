workspace(name = "tiepoint")

load("//tools/bazel:pkg_config.bzl", "pkg_config")

# See tools/bazel/stand_ins/README.md.
local_repository(
    name = "rules_cc",
    path = "tools/bazel/stand_ins/rules_cc",
)

local_repository(
    name = "rules_python",
    path = "tools/bazel/stand_ins/rules_python",
)

pkg_config(
    name = "system",
    extra_linkopts = {
        "grpc": ["-lgrpc++_reflection"],
        "s3": [
            "-laws-crt-cpp",
            "-laws-c-common",
        ],
    },
    libraries = {
        "absl": [
            "absl_cord",
            "absl_check",
            "absl_flat_hash_map",
            "absl_log",
            "absl_log_initialize",
            "absl_random_random",
            "absl_statusor",
            "absl_synchronization",
        ],
        "absl_flags": ["absl_flags_parse"],
        "grpc": ["grpc++"],
        "gtest": ["gmock_main"],
        "isal": ["libisal"],
        "mpi": ["ompi-c"],
        "prometheus": ["prometheus-cpp-pull"],
        "protobuf": ["protobuf"],
        "s3": ["aws-cpp-sdk-s3"],
    },
)

load("//tools/packaging:python_headers.bzl", "python_headers")

# The stable ABI serves Python 3.12 and later. nanobind needs a build for each version before.
python_headers(
    name = "python_abi3",
    defines = ["Py_LIMITED_API=0x030C0000"],
    prefix_variable = "BUILD_ENV",
)

python_headers(
    name = "python_310",
    prefix_variable = "PYTHON310_ENV",
)

python_headers(
    name = "python_311",
    prefix_variable = "PYTHON311_ENV",
)
