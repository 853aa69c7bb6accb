cc_binary(
    name = "chaos",
    testonly = True,
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = ["-O1"],
    deps = [
        "//base",
        "//client",
        "//shard",
        "//store",
        "//store:open",
        "//tests/support",
        "@system//:absl",
        "@system//:absl_flags",
    ],
)
