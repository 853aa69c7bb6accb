"""Network namespaces as hosts on one switch, for the benchmarks and the tests.

Use it under ISOLATED, so that the switch too is in a namespace with no way out. Nothing outlives
this process, and nothing needs root.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

ISOLATED = ("unshare", "--map-root-user", "--net")
PORT = 7461
# The rate of the links in the benchmarks, unless a row says otherwise.
MEGABITS = 1000


def seconds_on_link(size: float) -> float:
    return size * 8 / (MEGABITS * 1e6)


def _run(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


class Network(contextlib.ExitStack):
    """Leaving it ends all that was started on its hosts."""

    def __init__(self, megabits: int | None = None) -> None:
        """Every link carries `megabits` a second each way, if that is given."""
        super().__init__()
        if _run("ip -oneline address show scope global"):
            raise RuntimeError(f"run this under `{' '.join(ISOLATED)}`")
        self.megabits = megabits
        self.hosts: list[Host] = []
        _run("ip link add name switch up type bridge")
        self.callback(_run, "ip link delete switch")

    def add_host(self) -> Host:
        self.hosts.append(Host(self, len(self.hosts) + 1))
        return self.hosts[-1]

    def spawn(
        self, *command: object, env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[str]:
        words = ["setpriv", "--pdeathsig=KILL", *map(str, command)]
        pipe = subprocess.PIPE
        process = self.enter_context(
            subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True, env=env)
        )
        self.callback(process.kill)
        return process


class Host:
    def __init__(self, network: Network, number: int) -> None:
        self.address = f"10.0.0.{number}"
        self._network, self._port = network, f"port{number}"
        own = ["--net", "--mount", "--uts"]
        holder = network.spawn("unshare", *own, "sh", "-c", "echo && exec cat")
        answer(holder)
        self.namespaces = Path(f"/proc/{holder.pid}/ns")
        self._inside = f"nsenter --target {holder.pid} {' '.join(own)}"
        _run(
            f"ip link add name {self._port} up master switch "
            f"type veth peer name eth0 netns {holder.pid}"
        )
        network.callback(_run, f"ip link delete {self._port}")
        _run(f"{self._inside} ip address add {self.address}/24 dev eth0")
        for device in ("lo", "eth0"):
            _run(f"{self._inside} ip link set {device} up")
        if network.megabits is not None:
            shape = f"root tbf rate {network.megabits}mbit burst 256k latency 50ms"
            _run(f"tc qdisc add dev {self._port} {shape}")
            _run(f"{self._inside} tc qdisc add dev eth0 {shape}")

    def inside(self) -> list[str]:
        """The words that run a command on this host."""
        return [*self._inside.split(), f"--wdns={Path.cwd()}"]

    def enter(self) -> None:
        """Moves this process, which must have one thread, to this host."""
        for kind in ("net", "mnt"):
            with (self.namespaces / kind).open() as namespace:
                os.setns(namespace.fileno())

    def has(self, pid: int) -> bool:
        return os.readlink(f"/proc/{pid}/ns/net") == os.readlink(self.namespaces / "net")

    def start(
        self, *command: object, env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[str]:
        return self._network.spawn(*self.inside(), *command, env=env)

    def daemon(self, root: object, *options: str) -> subprocess.Popen[str]:
        """Returns once it serves, or has exited."""
        listen = f"--listen=0.0.0.0:{PORT}"
        process = self.start("tiepointd", f"--root={root}", listen, "--insecure", *options)
        answer(process)
        return process

    def hide(self, folder: Path) -> None:
        """Gives this host an empty folder of its own in that place."""
        subprocess.run([*self._inside.split(), "mount", "-t", "tmpfs", "own", folder], check=True)

    def set_connected(self, connected: bool) -> None:
        """Without a word to either end, as when a switch fails."""
        _run(f"ip link set {self._port} {'master switch' if connected else 'nomaster'}")

    def received(self) -> int:
        """Bytes so far."""
        [link] = json.loads(_run(f"ip -json -stats link show {self._port}"))
        return int(link["stats64"]["tx"]["bytes"])


def answer(process: subprocess.Popen[str]) -> str:
    """Its next line."""
    assert process.stdout is not None
    return process.stdout.readline().strip()


def tell(processes: list[subprocess.Popen[str]], line: str) -> None:
    for process in processes:
        print(line, file=process.stdin, flush=True)
