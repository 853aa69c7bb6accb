# What tiepointd adds to the server: options, signals and metrics.
cc_library(
    name = "daemon",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    copts = ["-O1"],
    visibility = ["//server:__subpackages__"],
    deps = [
        "//base",
        "//rpc",
        "//server",
        "//server:options",
        "//shard:headers",
        "//store:open",
        "//store/catalogue",
        "@system//:absl",
        "@system//:prometheus",
    ],
    alwayslink = True,
)
