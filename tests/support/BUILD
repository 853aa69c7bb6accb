package(
    default_testonly = True,
    default_visibility = ["//:__subpackages__"],
)

cc_library(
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
    copts = ["-O1"],
    deps = [
        "//base",
        "//proto:coordinator",
        "//rpc",
        "//shard",
        "@system//:absl",
        "@system//:gtest",
    ],
)

cc_library(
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
    copts = [
        "-O0",
        "-U_FORTIFY_SOURCE",
    ],
    deps = [
        ":support",
        "//base",
        "//client",
        "//server",
        "//shard",
        "//store",
        "//store/catalogue",
        "//store/folder",
        "//store/format",
        "@system//:absl",
    ],
)
