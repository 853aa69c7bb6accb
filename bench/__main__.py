"""Runs the benchmarks, each beside its peer and its physical limit."""

from __future__ import annotations

import argparse
import functools
import os
import pickle
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from bench import cgroups, machine, network, report, shapes, testbed
from bench.groups import after_training, copies, description, follow, long_run, native, one_process
from bench.results import Row
from bench.settings import Settings

# Functions of bench/groups/torch_ranks.py.
_TORCH = (
    "save",
    "tmpfs",
    "columns",
    "stall",
    "load",
    "small",
    "experts",
    "names",
    "adam",
    "training",
    "overlap",
    "prepare",
    "snapshot",
    "large",
    "soak",
    "s3",
)


def _run_ranks(group: str, settings: Settings) -> list[Row]:
    """In new processes with a new daemon, so that first runs and peaks of memory are its own."""
    with machine.daemon(settings.folder / "daemon") as daemon:
        exchange = settings.folder / "exchange.pickle"
        exchange.write_bytes(pickle.dumps((group, settings, daemon)))
        launcher = ["torchrun", "--standalone", "--local-addr=127.0.0.1"]
        subprocess.run(
            [
                *launcher,
                f"--nproc-per-node={shapes.RANKS}",
                "-m",
                "bench.groups.torch_ranks",
                exchange,
            ],
            env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
            stdout=sys.stderr,
            check=True,
        )
        rows: list[Row] = pickle.loads(exchange.read_bytes())
        return rows


def _run_hosts(module: str, settings: Settings, *namespaces: str) -> list[Row]:
    exchange = settings.folder / "exchange.pickle"
    exchange.write_bytes(pickle.dumps(settings))
    subprocess.run(
        [*network.ISOLATED, *namespaces, sys.executable, "-m", module, exchange], check=True
    )
    rows: list[Row] = pickle.loads(exchange.read_bytes())
    return rows


def _run_apart(function: str, settings: Settings, prefix: tuple[str, ...] = ()) -> list[Row]:
    """A MODULE:FUNCTION of bench.groups, in a process that can fork its jobs."""
    exchange = settings.folder / "exchange.pickle"
    exchange.write_bytes(pickle.dumps((f"bench.groups.{function}", settings)))
    with cgroups.cores_as_in_a_container():
        subprocess.run(
            [*prefix, sys.executable, "-m", "bench.jobs", exchange],
            env=os.environ | {"OMP_NUM_THREADS": "1", "TIEPOINT_TOKEN": secrets.token_hex()},
            stdout=sys.stderr,
            check=True,
        )
    rows: list[Row] = pickle.loads(exchange.read_bytes())
    return rows


def _run_on_ceph(settings: Settings) -> list[Row]:
    if missing := testbed.what_is_missing():
        print(f"left out ceph: it needs {missing}", file=sys.stderr)
        return []
    return _run_apart("ceph:saves", settings, prefix=testbed.inside("ceph"))


def _run_in_jax(settings: Settings) -> list[Row]:
    """In the environment that has JAX, which ./dev names."""
    exchange = settings.folder / "exchange.pickle"
    exchange.write_bytes(pickle.dumps(settings))
    command = [os.environ["JAX_PYTHON"], "-m", "bench.groups.jax_trees", str(exchange)]
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(shapes.RANKS)}
    subprocess.run(command, env=os.environ | devices, stdout=sys.stderr, check=True)
    rows: list[Row] = pickle.loads(exchange.read_bytes())
    return rows


_OTHERS: dict[str, Callable[[Settings], list[Row]]] = {
    "mpi": native.save_mpi,
    "plan": native.plan,
    "large-job": lambda settings: _run_hosts("bench.groups.large_job", settings, "--mount"),
    "hosts": functools.partial(_run_hosts, "bench.groups.hosts"),
    "writers": functools.partial(_run_hosts, "bench.groups.writers"),
    "ceph": _run_on_ceph,
    "jax": _run_in_jax,
    "paced": one_process.save_paced_ranks,
    "coordinator": one_process.coordinator_cpu,
    "load-one": one_process.load_one,
    "copy": copies.copy,
    "after-training": after_training.average_and_stats,
    "description": description.repeated_snapshots,
    "follow": follow.follow,
    "kill": functools.partial(_run_apart, "recovery:after_kill"),
    "lost-host": functools.partial(_run_apart, "recovery:after_lost_host", prefix=network.ISOLATED),
    "parity": functools.partial(_run_apart, "parity:costs", prefix=network.ISOLATED),
    "goodput": functools.partial(_run_apart, "goodput:goodput"),
    "long-run": long_run.save_long_run,
}


def main() -> None:
    groups = [*_TORCH, *_OTHERS]
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    parser.add_argument("--size", type=float, default=1, help="1 is 2.47 GB (default: 1)")
    parser.add_argument("--runs", type=int, default=5, help="after a warm-up (default: 5)")
    parser.add_argument(
        "--seconds", type=float, default=135, help="of goodput, for each contender (default: 135)"
    )
    parser.add_argument("--only", nargs="+", choices=groups, default=groups, help="groups of rows")
    parser.add_argument("--no-peers", action="store_true", help="time only us and the limits")
    parser.add_argument("--folder", type=Path, help="where to write (default: out/)")
    parser.add_argument("--chart", type=Path, help="draw a chart into this .svg or .png file")
    options = parser.parse_args()
    if options.size <= 0 or options.runs < 1 or options.seconds <= 0:
        parser.error("--size, --runs and --seconds must be positive")

    parent = (options.folder or machine.PROGRAMS.parent / "out").resolve()
    parent.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    for group in options.only:
        print(f"measuring {group}", file=sys.stderr)
        place = "/dev/shm" if group == "tmpfs" else parent
        with tempfile.TemporaryDirectory(prefix="bench-", dir=place) as folder:
            settings = Settings(
                Path(folder), options.size, options.runs, not options.no_peers, options.seconds
            )
            rows += _OTHERS[group](settings) if group in _OTHERS else _run_ranks(group, settings)
        os.sync()
    print(report.as_json(rows) if options.json else report.table(rows))
    if options.chart:
        report.draw(rows, options.chart)


if __name__ == "__main__":
    main()
