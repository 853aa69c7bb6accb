# libtiepoint.so, for the tarball.
cc_shared_library(
    name = "tiepoint",
    user_link_flags = ["-Wl,-soname,libtiepoint.so"],
    deps = [
        "//client",
        "//shard",
    ],
)
