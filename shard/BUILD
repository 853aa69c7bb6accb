load("//tools/bazel:rules.bzl", "gtest")

package(default_visibility = ["//:__subpackages__"])

# Part of the client library's public interface.
PUBLIC_HEADERS = [
    "dtype.h",
    "errors.h",
    "piece.h",
    "state.h",
    "value.h",
]

filegroup(
    name = "public_headers",
    srcs = PUBLIC_HEADERS,
)

cc_library(
    name = "shard",
    srcs = glob(
        ["*.cc"],
        exclude = ["*_test.cc"],
    ),
    hdrs = glob(["*.h"]),
    deps = [
        "//proto:common",
        "//proto:layout",
        "//proto:value",
        "@system//:absl",
        "@system//:isal",
        "@system//:protobuf",
    ],
    # libtiepoint.so keeps what nothing in it calls.
    alwayslink = True,
)

gtest(
    name = "shard_test",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":shard",
        "//tests/support",
    ],
)
