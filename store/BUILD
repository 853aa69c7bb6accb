load("//tools/bazel:rules.bzl", "gtest", "library")

# The interface to a storage, and the names in it.
library(
    name = "store",
    srcs = [
        "names.cc",
        "shared_file_probe.cc",
        "storage.cc",
    ],
    hdrs = [
        "names.h",
        "shared_file_probe.h",
        "storage.h",
    ],
    visibility = [
        "//:programs",
        "//client:__subpackages__",
        "//server:__subpackages__",
        "//store:__subpackages__",
    ],
    deps = [
        "//base",
        "//shard/geometry",
        "@system//:absl",
    ],
)

# Chooses the storage for a path or a URL.
library(
    name = "open",
    srcs = ["open_storage.cc"],
    hdrs = ["open_storage.h"],
    visibility = [
        "//:programs",
        "//client:__subpackages__",
        "//server:__subpackages__",
    ],
    deps = [
        ":store",
        "//base",
        "//store/folder",
        "//store/s3",
        "@system//:absl",
    ],
)

gtest(
    name = "store_test",
    srcs = glob(["*_test.cc"]),
    linkopts = ["-Wl,--wrap=fsync,--wrap=pwrite,--wrap=statx,--wrap=fchmod"],
    deps = [
        ":open",
        ":store",
        "//base",
        "//shard/geometry",
        "//store/catalogue",
        "//store/folder",
        "//store/format",
        "//tests/support",
    ],
)
