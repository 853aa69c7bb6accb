# The extension module for each Python ABI. tools/packaging gives them their libraries.
[
    cc_binary(
        name = "native_%s.so" % abi,
        srcs = glob([
            "binding/*.cc",
            "binding/*.h",
        ]),
        copts = [
            "-O1",
            "-fno-strict-aliasing",
            "-fvisibility=hidden",
        ],
        linkopts = ["-Wl,--version-script=$(location binding/exports.lds)"],
        linkshared = True,
        # Only ./dev package installs the older Pythons.
        tags = [] if abi == "abi3" else ["manual"],
        deps = [
            "binding/exports.lds",
            "//average",
            "//base",
            "//client",
            "//client/embedded",
            "//client/load",
            "//client/preemption",
            "//client/run",
            "//convert",
            "//copy",
            "//copy:headers",
            "//json",
            "//shard",
            "//shard/geometry",
            "//shard/plan",
            "//shard/value",
            "//stats",
            "//store",
            "//store:open",
            "//store/folder",
            "//store/format",
            "@system//:absl",
            "@python_%s//:nanobind" % abi,
        ],
    )
    for abi in [
        "abi3",
        "310",
        "311",
    ]
]
