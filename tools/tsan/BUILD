cc_library(
    name = "tsan",
    srcs = ["libraries.cc"],
    copts = ["-fno-sanitize=thread"],
    linkopts = [
        "-ldl",
        "-rdynamic",
    ],
    tags = ["manual"],
    visibility = ["//visibility:public"],
    deps = ["@system//:absl"],
    alwayslink = True,
)
