load("//tools/bazel:rules.bzl", "library")

# Hearing of commits without looking for them.
library(
    name = "watch",
    srcs = ["folder_watch.cc"],
    hdrs = ["folder_watch.h"],
    visibility = [
        "//:programs",
        "//client:__subpackages__",
        "//server:__subpackages__",
    ],
    deps = [
        "//base",
        "//store",
        "@system//:absl",
    ],
)
