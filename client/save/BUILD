# A save on the rank, before and beside the streaming.
cc_library(
    name = "save",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//client:__subpackages__"],
    deps = [
        "//base",
        "//client:headers",
        "//shard/geometry",
        "@system//:absl",
    ],
    alwayslink = True,
)
