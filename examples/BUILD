package(default_visibility = ["//tests:__pkg__"])

cc_binary(
    name = "demo",
    srcs = [
        "demo.cc",
        "demo_model.cc",
        "demo_model.h",
    ],
    deps = [
        "//client/mpi",
        "//shard",
        "//store",
        "@system//:absl_flags",
    ],
)

cc_binary(
    name = "minimal",
    srcs = ["minimal.cc"],
    deps = ["//client/mpi"],
)
