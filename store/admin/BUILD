load("//tools/bazel:rules.bzl", "library")

# Looking after runs, for the admin RPC and for a process that sees the storage itself.
library(
    name = "admin",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//:programs",
        "//client:__subpackages__",
        "//server:__subpackages__",
    ],
    deps = [
        "//base",
        "//proto:admin",
        "//store",
        "//store/catalogue",
        "//store/format",
        "@system//:absl",
        "@system//:protobuf",
    ],
)
