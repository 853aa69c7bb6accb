cc_binary(
    name = "tiepoint",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = ["-O1"],
    visibility = ["//visibility:public"],
    deps = [
        "//client",
        "//convert",
        "//proto:admin",
        "//shard",
        "//store",
    ],
)
