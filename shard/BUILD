cc_library(
    name = "shard",
    hdrs = glob(["*.h"]),
    visibility = ["//visibility:public"],
    deps = ["@system//:absl"],
)
