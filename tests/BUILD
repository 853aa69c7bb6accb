filegroup(
    name = "formats",
    srcs = glob(["formats/**"]),
    visibility = [":__subpackages__"],
)
