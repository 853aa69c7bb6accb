load("//tools/bazel:rules.bzl", "program")

program(
    name = "tiepoint",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//visibility:public"],
    deps = [
        "//average",
        "//base",
        "//client",
        "//client/run",
        "//convert",
        "//copy",
        "//json",
        "//proto:admin",
        "//shard",
        "//shard/geometry",
        "//stats",
        "//store",
        "//store:open",
        "//store/admin",
        "//store/catalogue",
        "//ui",
        "//wrapper",
        "@system//:absl",
    ],
)
