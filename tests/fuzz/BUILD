# This only keeps the targets compiling. `./dev test fuzz` builds each with clang and runs it.
cc_library(
    name = "fuzz",
    testonly = True,
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = [
        "-O0",
        "-U_FORTIFY_SOURCE",
    ],
    linkstatic = True,
    deps = [
        "//base",
        "//client/run",
        "//proto:layout",
        "//rpc",
        "//shard/geometry",
        "//shard/plan",
        "//shard/value",
        "//store",
        "//store/format",
        "@system//:absl",
    ],
)
