"""Runs clang-tidy on each source that has not passed before with the same contents.

usage: tidy.py CACHE_FOLDER CLANG_TIDY_ARGUMENT... < SOURCES_ENDED_BY_NUL
"""

import concurrent.futures
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path


@functools.cache
def _own_includes(path: Path) -> list[Path]:
    names = re.findall(r'#include "(?:tiepoint/)?(.+)"', path.read_text())
    return [Path(name) for name in names if Path(name).is_file()]


def _digest(source: Path) -> str:
    """Of all that can change the verdict on `source`."""
    files = [source]
    for file in files:
        files += [header for header in _own_includes(file) if header not in files]
    files += [Path(".clang-tidy"), Path(".bazelrc"), Path("tools/lint/tidy.sh")]
    files += sorted(Path("proto/tiepoint").rglob("*.proto"))
    # The environments' folders are named for their pins.
    digest = hashlib.sha256(f"{shutil.which('clang-tidy')} {os.environ['BUILD_ENV']}".encode())
    for file in files:
        digest.update(bytes(file) + b"\0" + file.read_bytes())
    return digest.hexdigest()


def main(cache: str, *arguments: str) -> None:
    def passes(source: str) -> bool:
        mark = Path(cache, _digest(Path(source)))
        if not mark.exists() and subprocess.call(["clang-tidy", *arguments, source]) == 0:
            mark.touch()
        return mark.exists()

    Path(cache).mkdir(parents=True, exist_ok=True)
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = list(pool.map(passes, sys.stdin.read().split("\0")[:-1]))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main(*sys.argv[1:])
