"""Runs clang-tidy on each source that has not passed before with the same contents.

usage: tidy.py CACHE_FOLDER CLANG_TIDY_ARGUMENT... < SOURCES_ENDED_BY_NUL
"""

import concurrent.futures
import functools
import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

# What decides how every source is compiled and checked.
_SETTINGS = [
    *map(Path, [".bazelrc", ".clang-tidy", "WORKSPACE", "tools/compile_commands.py"]),
    *map(Path, ["tools/env/build.yml", "tools/env/lint.yml", "tools/bazel/BUILD"]),
    *sorted(Path("tools/bazel").glob("*.bzl")),
    *sorted(Path("tools/lint").glob("*_headers.h")),
    *sorted(Path("tools/lint").glob("tidy.*")),
]


@functools.cache
def _own_includes(path: Path) -> list[Path]:
    """A generated header stands for its schema, which imports others."""
    names = re.findall(r'^(?:#include|import) "(.+)"', path.read_text(), re.MULTILINE)
    paths = [
        Path("proto", re.sub(r"(\.grpc)?\.pb\.h$", ".proto", name))
        if name.startswith("tiepoint/v1/")
        else Path(name.removeprefix("tiepoint/"))
        for name in names
    ]
    return [path for path in paths if path.is_file()]


def _inputs(source: Path) -> list[Path]:
    """The files that can change the verdict on `source`."""
    files = [source]
    for file in files:
        files += [header for header in _own_includes(file) if header not in files]
    packages = {folder / "BUILD" for file in files for folder in file.parents}
    return [*files, *sorted(filter(Path.is_file, packages)), *_SETTINGS]


def _digest(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(bytes(file) + b"\0" + file.read_bytes())
    return digest.hexdigest()


def main(cache: str, *arguments: str) -> None:
    def passes(source: str) -> bool:
        mark = Path(cache, _digest(_inputs(Path(source))))
        if not mark.exists() and subprocess.call(["clang-tidy", *arguments, source]) == 0:
            mark.touch()
        return mark.exists()

    Path(cache).mkdir(parents=True, exist_ok=True)
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = list(pool.map(passes, sys.stdin.read().split("\0")[:-1]))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main(*sys.argv[1:])
