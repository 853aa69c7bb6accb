cc_library(
    name = "client",
    hdrs = glob(["*.h"]),
    visibility = ["//visibility:public"],
    deps = ["//shard"],
)
