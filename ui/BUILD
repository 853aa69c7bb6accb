load("//tools/bazel:rules.bzl", "library")

# The page's files and Plotly's script become strings in the program, so it needs no other file.
genrule(
    name = "assets_source",
    srcs = glob(["page/*"]),
    outs = ["assets_data.cc"],
    cmd = "$(location embed.sh) $(SRCS) > $@",
    tools = ["embed.sh"],
)

cc_library(
    name = "assets",
    srcs = ["assets_data.cc"],
    hdrs = ["assets.h"],
    copts = ["-w"],
)

# The read-only web page of `tiepoint ui`.
library(
    name = "ui",
    srcs = glob(["*.cc"]),
    hdrs = glob(
        ["*.h"],
        exclude = ["assets.h"],
    ),
    visibility = ["//:programs"],
    deps = [
        ":assets",
        "//base",
        "//client:headers",
        "//client/load",
        "//client/run",
        "//convert",
        "//json",
        "//rpc",
        "//stats",
        "//store",
        "//store/catalogue",
        "@system//:absl",
    ],
)
