# For the tarball. cc_shared_library would drop the system libraries, which have no sources.
cc_binary(
    name = "libtiepoint.so",
    linkopts = [
        # Raise it in each release that changes the layout of a public type.
        "-Wl,-soname,libtiepoint.so.1",
        "-Wl,--version-script=$(location exports.lds)",
        "-Wl,--no-undefined",
    ],
    linkshared = True,
    deps = [
        "exports.lds",
        "//copy:copying",
    ],
)
