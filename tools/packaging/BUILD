# For the tarball. cc_shared_library would drop the system libraries, which have no sources.
cc_binary(
    name = "libtiepoint.so",
    linkopts = [
        "-Wl,-soname,libtiepoint.so",
        "-Wl,--no-undefined",
    ],
    linkshared = True,
    deps = ["//client"],
)
