# For LD_PRELOAD. `./dev test mounts` uses it.
cc_binary(
    name = "libmount_double.so",
    testonly = True,
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    # Fortified headers define some of the functions that this replaces.
    copts = ["-U_FORTIFY_SOURCE"],
    # The programs bring their own C++ library, which this one must not load in its place.
    linkopts = [
        "-ldl",
        "-pthread",
        "-Wl,--as-needed",
    ],
    linkshared = True,
)
