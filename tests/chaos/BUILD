cc_binary(
    name = "chaos",
    testonly = True,
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = ["-O1"],
    deps = [
        "//client",
        "//store",
        "//tests/support",
        "@system//:absl_flags",
    ],
)
