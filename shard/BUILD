load("//tools/bazel:rules.bzl", "library")

# The public headers, included as "tiepoint/shard/NAME.h".
cc_library(
    name = "headers",
    hdrs = [
        "dtype.h",
        "errors.h",
        "piece.h",
        "state.h",
        "value.h",
    ],
    include_prefix = "tiepoint/shard",
    visibility = [
        "//:programs",
        "//base:__subpackages__",
        "//client:__subpackages__",
        "//rpc:__subpackages__",
        "//server:__subpackages__",
        "//shard:__subpackages__",
        "//store:__subpackages__",
    ],
    deps = [
        "@system//:absl",
    ],
)

library(
    name = "shard",
    srcs = [
        "describe.cc",
        "dtype.cc",
        "piece.cc",
        "value.cc",
    ],
    hdrs = [
        "describe.h",
        "limits.h",
        "parts.h",
    ],
    visibility = [
        "//:programs",
        "//client:__subpackages__",
        "//server:__subpackages__",
        "//shard:__subpackages__",
        "//store:__subpackages__",
    ],
    deps = [
        ":headers",
        "//base",
        "@system//:absl",
    ],
    alwayslink = True,
)
