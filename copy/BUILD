load("//tools/bazel:rules.bzl", "library")

# The public header, included as "tiepoint/copy/copying.h".
cc_library(
    name = "headers",
    hdrs = ["copying.h"],
    include_prefix = "tiepoint/copy",
    visibility = ["//:programs"],
    deps = ["//client:headers"],
)

# What users depend on.
cc_library(
    name = "copying",
    implementation_deps = [":copy"],
    visibility = ["//visibility:public"],
    deps = [
        ":headers",
        "//client",
    ],
)

# Copying checkpoints between runs, one by one or as a mirror, and amending one.
library(
    name = "copy",
    srcs = glob(["*.cc"]),
    hdrs = glob(
        ["*.h"],
        exclude = ["copying.h"],
    ),
    visibility = ["//:programs"],
    deps = [
        ":headers",
        "//base",
        "//client:headers",
        "//client/embedded",
        "//client/load",
        "//client/run",
        "//client/save",
        "//convert",
        "//rpc",
        "//shard:headers",
        "//shard/geometry",
        "//store",
        "//store:open",
        "//store/catalogue",
        "//store/format",
        "@system//:absl",
    ],
    alwayslink = True,
)
