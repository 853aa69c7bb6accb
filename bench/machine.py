"""The programs that the benchmarks run, and what /proc says of a process."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import subprocess
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

PROGRAMS = Path(__file__).resolve().parents[1] / "bazel-bin"


def output(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def limit(kind: str, size: int, threads: int, *flags: str) -> float:
    """The seconds that the bare hardware needs for that many bytes."""
    program = PROGRAMS / "bench/programs/limits"
    return float(output(program, kind, f"--bytes={size}", f"--threads={threads}", *flags))


@dataclasses.dataclass
class Daemon:
    url: str
    pid: int
    log: Path


@contextlib.contextmanager
def daemon(root: Path, *options: str) -> Iterator[Daemon]:
    root.mkdir(exist_ok=True)
    log = root / f"daemon{len(options)}.log"
    command = [PROGRAMS / "server/tiepointd", f"--root={root}", "--listen=127.0.0.1:0", *options]
    with (
        log.open("w") as stderr,
        subprocess.Popen(
            [str(word) for word in command], stdout=subprocess.PIPE, stderr=stderr, text=True
        ) as process,
    ):
        try:
            assert process.stdout is not None
            yield Daemon("grpc://" + process.stdout.readline().split()[-1], process.pid, log)
        finally:
            process.terminate()


def status(pid: int, field: str) -> int:
    """A number from /proc/PID/status. Sizes are in KiB."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field + ":"))


def peak_mib(pid: int) -> int:
    return status(pid, "VmHWM") // 1024


def cpu_seconds(pid: int) -> float:
    # What clock_getcpuclockid() returns, which Python lacks. /proc counts only in steps of 10 ms.
    return time.clock_gettime(~pid << 3 | 2)


def received_bytes() -> int:
    """So far, on the link of this process's host in a bench.network."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[0]) for line in lines if "eth0:" in line)


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def usage(pid: int) -> dict[str, int]:
    return {
        "private MiB": status(pid, "RssAnon") // 1024,
        "shared MiB": status(pid, "RssShmem") // 1024,
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": status(pid, "Threads"),
    }


def memory_file_bytes(pids: Iterable[int]) -> int:
    """The pages of the shared memory that these have open. Each counts once, mapped or not."""
    sizes = {}
    for pid in pids:
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(link).startswith("/memfd:"):
                    found = link.stat()
                    sizes[found.st_ino] = found.st_blocks * 512
    return sum(sizes.values())


def each_file(folder: Path) -> Iterator[int]:
    """Opens the folder and all in it, one at a time."""
    for path in [folder, *folder.rglob("*")]:
        descriptor = os.open(path, os.O_RDONLY)
        yield descriptor
        os.close(descriptor)


def evict(folder: Path) -> None:
    """Drops the files from the page cache."""
    for descriptor in each_file(folder):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
