load("//tools/bazel:rules.bzl", "library")

# The mode of tiepointd that outlives a job's ranks, and commits their last snapshot.
library(
    name = "keeper",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:programs"],
    deps = [
        "//base",
        "//client:headers",
        "//client/embedded",
        "//client/session",
        "//keeper/offer",
        "//keeper/parity",
        "//keeper/peers",
        "//proto:keeper",
        "//rpc",
        "//snapshot",
        "//snapshot:keeper_socket",
        "//snapshot:rescue_rule",
        "//store",
        "@system//:absl",
    ],
)
