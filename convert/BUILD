# Checkpoints to and from the folders of other tools, and their comparison.
cc_library(
    name = "convert",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:programs"],
    deps = [
        "//client",
        "//shard",
        "//store",
        "@system//:absl",
    ],
)
