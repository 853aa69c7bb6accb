load("//tools/bazel:rules.bzl", "proto_cc_library")

package(default_visibility = ["//:__subpackages__"])

proto_cc_library(name = "value")

proto_cc_library(name = "assembly")

proto_cc_library(name = "notes")

proto_cc_library(
    name = "layout",
    deps = [
        ":assembly",
        ":notes",
    ],
)

proto_cc_library(
    name = "manifest",
    deps = [
        ":assembly",
        ":notes",
    ],
)

proto_cc_library(name = "journal")

proto_cc_library(
    name = "roster",
    grpc = True,
    deps = [":common"],
)

proto_cc_library(
    name = "common",
    deps = [":manifest"],
)

proto_cc_library(
    name = "coordinator",
    grpc = True,
    deps = [
        ":common",
        ":manifest",
    ],
)

proto_cc_library(
    name = "keeper",
    deps = [
        ":common",
        ":coordinator",
        ":manifest",
    ],
)

proto_cc_library(
    name = "offer",
    grpc = True,
    deps = [
        ":coordinator",
        ":manifest",
    ],
)

proto_cc_library(
    name = "parity",
    grpc = True,
    deps = [
        ":common",
        ":coordinator",
        ":keeper",
    ],
)

proto_cc_library(
    name = "writer",
    grpc = True,
)

proto_cc_library(
    name = "reader",
    grpc = True,
)

proto_cc_library(
    name = "admin",
    grpc = True,
    deps = [
        ":common",
        ":manifest",
    ],
)
