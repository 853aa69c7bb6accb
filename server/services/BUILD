load("//tools/bazel:rules.bzl", "library")

# The admin and reader services.
library(
    name = "services",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//server:__subpackages__"],
    deps = [
        "//base",
        "//proto:admin_grpc",
        "//proto:reader",
        "//proto:reader_grpc",
        "//rpc",
        "//server:options",
        "//server/coordinator",
        "//store",
        "//store/admin",
        "//store/catalogue",
        "//store/format",
        "//store/watch",
        "@system//:absl",
        "@system//:grpc",
    ],
)
