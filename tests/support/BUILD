load("//tools/bazel:rules.bzl", "UNOPTIMISED", "library")

package(
    default_testonly = True,
    default_visibility = ["//:__subpackages__"],
)

library(
    name = "support",
    srcs = [
        "naive.cc",
        "process.cc",
        "proxy.cc",
        "testing.cc",
    ],
    hdrs = [
        "naive.h",
        "process.h",
        "proxy.h",
        "recording_outbox.h",
        "testing.h",
    ],
    # GCC is wrong about Abseil's inlined vectors.
    copts = ["-Wno-maybe-uninitialized"],
    deps = [
        "//base",
        "//proto:coordinator",
        "//rpc",
        "//shard",
        "@system//:absl",
        "@system//:gtest",
    ],
)

library(
    name = "service",
    srcs = [
        "faulty_storage.cc",
        "memory_storage.cc",
        "scenarios.cc",
        "service_fixture.cc",
    ],
    hdrs = [
        "faulty_storage.h",
        "memory_storage.h",
        "scenarios.h",
        "service_fixture.h",
    ],
    copts = UNOPTIMISED,
    deps = [
        ":support",
        "//base",
        "//client",
        "//convert",
        "//copy",
        "//server",
        "//shard",
        "//store",
        "//store/catalogue",
        "//store/folder",
        "//store/format",
        "@system//:absl",
    ],
)
