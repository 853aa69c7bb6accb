"""Named hosts on one switch, inside the namespaces of tools/testbed.sh."""

from __future__ import annotations

import os
import platform
import subprocess
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from bench.network import Host, Network

_Value = TypeVar("_Value")


def inside(*packages: str) -> tuple[str, ...]:
    """The words that run a command in a testbed with these lists of tools/debian."""
    root = Path(__file__).parents[1]
    script = 'ROOT=$0; . "$0/tools/toolchain.sh"; . "$0/tools/testbed.sh"; in_testbed "$@"'
    return ("bash", "-euc", script, str(root), *packages, "--")


def what_is_missing() -> str | None:
    """What this machine lacks for a testbed."""
    if os.geteuid() != 0:
        return "root"
    system = platform.freedesktop_os_release()
    return None if (system["ID"], system.get("VERSION_ID")) == ("debian", "12") else "Debian 12"


def until(condition: Callable[[], _Value], what: str, seconds: float = 120) -> _Value:
    """The first true value of `condition()`."""
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, f"waited {seconds} s for {what}"
        time.sleep(0.1)
    return value


class Cluster(Network):
    """Its hosts are h1 at 10.0.0.1, h2 and so on. Leaving it stops their services, last first."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        names = "".join(f"10.0.0.{number} h{number}\n" for number in range(1, 10))
        # PyTorch looks its peers up under their IPv6 form, and complains if there is no name.
        names += "".join(f"::ffff:10.0.0.{number} h{number}-ipv6\n" for number in range(1, 10))
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")

    def add_host(self) -> Node:
        self.hosts.append(node := Node(self, len(self.hosts) + 1))
        return node

    def join_switch(self) -> None:
        """Lets this process reach the hosts, as 10.0.0.254."""
        # A bridge's hardware address would otherwise change with its ports.
        for words in (
            "link set switch address 02:00:00:00:00:fe",
            "address replace 10.0.0.254/24 dev switch",
        ):
            subprocess.run(["ip", *words.split()], check=True)

    def service(
        self, name: str, *command: object, env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        """Starts a program that stays in the foreground, with its output in NAME.log."""
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env
            )
        self.callback(stop, process)
        return process


def stop(process: subprocess.Popen[Any]) -> None:
    process.terminate()
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()


class Node(Host):
    """It has a name, a boot id, a /run and a /mnt of its own, and shares all other files."""

    def __init__(self, cluster: Cluster, number: int) -> None:
        super().__init__(cluster, number)
        self.name, self.cluster = f"h{number}", cluster
        self.run(
            "sh",
            "-ec",
            f"""hostname {self.name}
            mount --bind {cluster.folder}/hosts /etc/hosts
            mount --bind /dev/null /etc/resolv.conf
            mount -t tmpfs own /run
            mount -t tmpfs own /mnt
            echo {uuid.uuid4()} >/run/boot_id
            mount --bind /run/boot_id /proc/sys/kernel/random/boot_id""",
        )

    def run(
        self, *command: object, check: bool = True, timeout: float = 120, **options: Any
    ) -> str:
        """Returns its output."""
        words = [*self.inside(), *map(str, command)]
        result = subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)
        assert not check or result.returncode == 0, result
        return str(result.stdout)

    def service(
        self, name: str, *command: object, env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        return self.cluster.service(f"{self.name}-{name}", *self.inside(), *command, env=env)

    def mount(self, *command: object, at: str, env: Mapping[str, str] | None = None) -> None:
        """Starts a FUSE program, and returns once its file system is there."""
        self.run("mkdir", "-p", at)
        program = self.service("mount", *command, env=env)

        def is_mounted() -> bool:
            assert program.poll() is None, command
            return f" {at} " in self.run("cat", "/proc/mounts")

        until(is_mounted, f"{at} on {self.name}")
