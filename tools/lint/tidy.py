"""Runs clang-tidy on each source that has not passed before with the same contents.

usage: tidy.py CACHE_FOLDER PASSED_COMMIT CLANG_TIDY_ARGUMENT... < SOURCES_ENDED_BY_NUL

A source has passed if the cache says so, or if it and all that it depends on are as they were in
PASSED_COMMIT, which may be empty.
"""

import concurrent.futures
import functools
import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path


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
    files += [Path(".clang-tidy"), Path(".bazelrc"), Path("tools/lint/tidy.sh")]
    return [*files, Path("tools/env/build.yml"), Path("tools/env/lint.yml")]


def _digest(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(bytes(file) + b"\0" + file.read_bytes())
    return digest.hexdigest()


def _unchanged_since(commit: str) -> set[Path]:
    def paths(*words: str) -> set[Path]:
        output = subprocess.check_output(["git", *words], text=True)
        return set(map(Path, output.split("\0")[:-1]))

    # A shallow clone lacks the commit.
    if not commit or subprocess.call(["git", "cat-file", "-e", commit]) != 0:
        return set()
    then = paths("ls-tree", "-rz", "--name-only", commit)
    return then - paths("diff", "-z", "--name-only", "--no-renames", commit)


def main(cache: str, passed_commit: str, *arguments: str) -> None:
    unchanged = _unchanged_since(passed_commit)

    def passes(source: str) -> bool:
        inputs = _inputs(Path(source))
        mark = Path(cache, _digest(inputs))
        if mark.exists() or unchanged.issuperset(inputs):
            return True
        if subprocess.call(["clang-tidy", *arguments, source]) == 0:
            mark.touch()
        return mark.exists()

    Path(cache).mkdir(parents=True, exist_ok=True)
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = list(pool.map(passes, sys.stdin.read().split("\0")[:-1]))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main(*sys.argv[1:])
