# What may use the libraries' internals. Everything else sees //client and //client/mpi.
package_group(
    name = "programs",
    packages = [
        "//average/...",
        "//bench/...",
        "//cli/...",
        "//convert/...",
        "//copy/...",
        "//daemon/...",
        "//examples/...",
        "//json/...",
        "//keeper/...",
        "//python/...",
        "//snapshot/...",
        "//stats/...",
        "//tests/...",
        "//ui/...",
        "//wrapper/...",
    ],
)
