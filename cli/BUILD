cc_binary(
    name = "tiepoint",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = ["-O1"],
    visibility = ["//visibility:public"],
    deps = [
        "//base",
        "//client",
        "//client/run",
        "//convert",
        "//proto:admin",
        "//shard",
        "//shard/geometry",
        "//store",
        "//store:open",
        "@system//:absl",
    ],
)
