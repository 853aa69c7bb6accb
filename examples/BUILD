package(default_visibility = ["//tests/process:__pkg__"])

cc_binary(
    name = "demo",
    srcs = [
        "demo.cc",
        "demo_model.cc",
        "demo_model.h",
    ],
    deps = [
        "//base",
        "//client/mpi",
        "//shard",
        "//shard/geometry",
        "//store",
        "//store/folder",
        "//store/format",
        "@system//:absl",
        "@system//:absl_flags",
    ],
)

cc_binary(
    name = "minimal",
    srcs = ["minimal.cc"],
    deps = ["//client/mpi"],
)
