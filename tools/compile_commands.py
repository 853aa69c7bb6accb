"""Turns `bazel aquery` output on stdin into compile_commands.json on stdout.

usage: compile_commands.py EXECUTION_ROOT CHECKOUT TOOLCHAIN_PREFIX
"""

import json
import sys
from pathlib import Path

# GCC takes these, and clang's tools do not.
_GCC_ONLY = (
    "-fno-canonical-system-headers",
    "-Wno-free-nonheap-object",
    "-frandom-seed=",
    "--include=tools/bazel/",
)


def main(execution_root: str, checkout: str, prefix: str) -> None:
    # What the environment's GCC knows by itself.
    sysroot = next(Path(prefix).glob("*-conda-linux-gnu/sysroot"))
    toolchain = [
        f"--target={sysroot.parent.name}",
        f"--gcc-toolchain={prefix}",
        f"--sysroot={sysroot}",
        f"-isystem{prefix}/include",
    ]
    commands = {}
    for action in json.load(sys.stdin)["actions"]:
        arguments = [
            # Bazel lays the links in its execution root anew for each build.
            f"{execution_root}/../../{word}" if word.startswith("external/") else word
            for word in action["arguments"]
            if not word.startswith(_GCC_ONLY)
        ]
        source = arguments[arguments.index("-c") + 1]
        if not source.startswith(("/", "bazel-out/")):
            commands[source] = {
                "directory": checkout,
                "file": source,
                "arguments": ["clang++", *toolchain, *arguments[1:]],
            }
    json.dump(list(commands.values()), sys.stdout, indent=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
