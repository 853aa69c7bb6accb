"""One rank of the benchmarks that go through the Python API. Each method is a group of rows."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import fsspec
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh

import tiepoint
from bench import fused_llama, machine, peers, shapes, timing, workload
from bench.groups import overlap, preemption
from bench.results import Row, Times, fastest, median
from bench.settings import Settings
from bench.timing import Contender
from bench.workload import COLUMNS, ROWS, State

# The limits are taken with each of these numbers of threads or streams, and the faster counts.
_THREADS = (2, 8)
_STREAMS = (1, 4)


class Groups:
    def __init__(
        self, settings: Settings, daemon: machine.Daemon, exits: contextlib.ExitStack
    ) -> None:
        self._settings, self._daemon, self._exits = settings, daemon, exits
        self._mesh = init_device_mesh("cpu", (shapes.RANKS,))
        self._shapes = shapes.llama(settings.size)
        self._bytes = shapes.total_bytes(self._shapes)
        self._saved = settings.folder / "daemon/run/timed"
        self._theirs = settings.folder / "peer"
        self._added: dict[str, int] = {}

    def save(self) -> list[Row]:
        state = workload.sharded(self._shapes, ROWS, self._mesh)
        embedded = self._join(self._saved.parent)
        times = self._in_turn(
            {
                "ours": self._saving(self._join(), state),
                "grpc": self._saving(self._join(transport="grpc"), state),
                "embedded": self._saving(embedded, state),
                **self._limits("write", self._bytes),
                **self._limits("grpc", self._bytes),
            },
            lambda: {
                "unified": peers.dcp_unified(self._theirs, state),
                "sharded": peers.dcp_sharded(self._theirs, lambda: state),
                "torch-checkpointing": peers.torch_checkpointing_save(self._theirs, state),
            },
        )
        disk = _best(times, "write")
        return [
            Row("save_unified", times["ours"], times["unified"], disk, details=self._memory()),
            Row("save_embedded", times["embedded"], times["unified"], disk),
            Row(
                "save_vs_sharded",
                times["ours"],
                times["sharded"],
                disk,
                _only(times, "torch-checkpointing"),
            ),
            Row("save_grpc", times["grpc"], times["unified"], _best(times, "grpc ")),
        ]

    def tmpfs(self) -> list[Row]:
        """Its folder is in memory, which stands in for a disk that is faster than the cores."""
        state = workload.sharded(self._shapes, ROWS, self._mesh)
        times = self._in_turn(
            {"ours": self._saving(self._join(), state), **self._limits("write", self._bytes)},
            lambda: {"peer": peers.dcp_sharded(self._theirs, lambda: state)},
        )
        return [Row("save_tmpfs", times["ours"], times["peer"], _best(times, "write"))]

    def columns(self) -> list[Row]:
        state = workload.sharded(self._shapes, COLUMNS, self._mesh)
        times = self._in_turn(
            {"ours": self._saving(self._join(), state), **self._limits("write", self._bytes)},
            lambda: {"peer": peers.dcp_unified(self._theirs, state)},
        )
        return [Row("save_unified_columns", times["ours"], times["peer"], _best(times, "write"))]

    def small(self) -> list[Row]:
        small = shapes.small_tensors(self._settings.size)
        state = workload.sharded(small, ROWS, self._mesh)
        times = self._in_turn(
            {
                "ours": self._saving(self._join(), state),
                **self._limits("write", shapes.total_bytes(small)),
            },
            lambda: {"peer": peers.dcp_sharded(self._theirs, lambda: state)},
        )
        each = [median(times["ours"]) / len(small) * 1e6]
        return [
            Row("save_small_tensors", times["ours"], times["peer"], _best(times, "write")),
            Row("small_tensor", each, unit="µs"),
        ]

    def experts(self) -> list[Row]:
        model = workload.mixture(self._settings.size, self._mesh)
        checkpointer = self._join()

        def saving(names: Literal["published", "memory"]) -> Contender:
            def clear() -> None:
                timing.on_first_rank(lambda: checkpointer.delete("timed"))

            save = self._watching_memory(lambda: checkpointer.save("timed", model, names=names))
            return timing.timed(save, after=clear)

        times = self._in_turn({"published": saving("published"), "memory": saving("memory")}, dict)
        return [
            Row("save_experts", times["published"], limit=times["memory"], details=self._memory())
        ]

    def names(self) -> list[Row]:
        fused = workload.sharded(fused_llama.fused(self._shapes), ROWS, self._mesh)
        # A job that changed its names at each save would plan each anew.
        contenders = {}
        ways: dict[str, Any] = {"function": fused_llama.to_hf, "own": "memory"}
        for key, names in ways.items():
            checkpointer = self._join()
            save = functools.partial(checkpointer.save, "timed", fused, names=names)
            delete = functools.partial(checkpointer.delete, "timed")
            contenders[key] = timing.timed(
                save, after=functools.partial(timing.on_first_rank, delete)
            )
        times = self._in_turn(contenders, dict)
        return [Row("save_names_function", times["function"], limit=times["own"])]

    def adam(self) -> list[Row]:
        module, optimizer = workload.with_adam(workload.sharded(self._shapes, ROWS, self._mesh))

        def both() -> State:
            return dict(zip(("model", "optimizer"), get_state_dict(module, optimizer), strict=True))

        ours = self._saving(self._join(), module.state_dict(), module, optimizer=optimizer)
        times = self._in_turn(
            {"ours": ours, **self._limits("write", 3 * self._bytes)},
            lambda: {"peer": peers.dcp_sharded(self._theirs, both)},
        )
        return [Row("save_adam", times["ours"], times["peer"], _best(times, "write"))]

    def large(self) -> list[Row]:
        large = shapes.llama(10 * self._settings.size)
        checkpointer = self._join()
        one = workload.sharded(self._shapes, ROWS, self._mesh)
        ten = workload.overlapping(large, self._mesh)
        times = self._in_turn(
            {
                "ten": self._saving(checkpointer, ten),
                "one": self._saving(checkpointer, one),
                "write ten": timing.limit("write", shapes.total_bytes(large), 8, self._theirs),
                "write one": timing.limit("write", self._bytes, 8, self._theirs),
            },
            dict,
        )
        ours, disk = (
            median(times[f"{who}ten"]) / median(times[f"{who}one"]) / 10 for who in ("", "write ")
        )
        growth = {"time for each byte, against size 1": f"{ours:.2f}x; the limit's {disk:.2f}x"}
        return [
            Row(
                "save_ten_times",
                times["ten"],
                limit=times["write ten"],
                details=growth | self._memory(),
            )
        ]

    def s3(self) -> list[Row]:
        """A quarter of the workload, as the store runs on the same cores."""
        quarter = shapes.llama(self._settings.size / 4)
        state = workload.sharded(quarter, ROWS, self._mesh)
        bucket = os.environ["TIEPOINT_TEST_S3"]
        checkpointer = self._join(f"{bucket}/ours")
        store = fsspec.filesystem("s3")

        def download_and_check() -> None:
            timing.on_first_rank(
                lambda: store.get(f"{bucket}/ours/timed", str(self._saved), recursive=True)
            )
            workload.check_file(self._saved, state)

        check = functools.cache(download_and_check)

        def clear() -> None:
            check()
            timing.on_first_rank(lambda: checkpointer.delete("timed"))

        save = functools.partial(checkpointer.save, "timed", workload.with_head(state))
        times = self._in_turn(
            {
                "ours": timing.timed(save, after=clear),
                **self._limits("s3", shapes.total_bytes(quarter), f"{bucket}/limit"),
            },
            lambda: {"peer": peers.dcp_s3(f"{bucket}/peer", state)},
        )
        details = {"MB": round(shapes.total_bytes(quarter) / 1e6)}
        return [Row("save_s3", times["ours"], times["peer"], _best(times, "s3"), details=details)]

    def load(self) -> list[Row]:
        checkpointer = self._join()
        state = workload.sharded(self._shapes, ROWS, self._mesh)
        checkpointer.save("timed", workload.with_head(state))
        if self._settings.peers:
            peers.dcp.save(state, checkpoint_id=self._theirs)
        columns = workload.sharded(self._shapes, COLUMNS, self._mesh)
        source = max(self._saved.glob("*.safetensors"), key=lambda path: path.stat().st_size)

        def ours(into: State) -> Contender:
            def forget() -> None:
                for tensor in into.values():
                    tensor.to_local().zero_()
                timing.evict(self._saved)

            return timing.timed(
                lambda: checkpointer.load("timed", into),
                before=forget,
                after=_once(lambda: workload.check_file(self._saved, into), self._saved),
            )

        times = self._in_turn(
            {
                "rows": ours(state),
                "columns": ours(columns),
                **self._limits("read", source.stat().st_size, source),
            },
            lambda: {
                "dcp rows": peers.dcp_load(self._theirs, state),
                "dcp columns": peers.dcp_load(self._theirs, columns),
                "torch-checkpointing": peers.torch_checkpointing_load(
                    self._settings.folder / "other", state
                ),
            },
        )
        disk = [seconds * self._bytes / source.stat().st_size for seconds in _best(times, "read")]
        return [
            Row(
                "load", times["rows"], times["dcp rows"], disk, _only(times, "torch-checkpointing")
            ),
            Row("load_reshard", times["columns"], times["dcp columns"], disk),
        ]

    def stall(self) -> list[Row]:
        state = workload.sharded(self._shapes, ROWS, self._mesh)
        start, _, clear = self._saving_async(state)

        def theirs(*, cached: bool) -> Contender:
            saver = peers.DcpAsync(self._theirs, state, cached=cached)
            return timing.timed(saver.start, after=saver.clear)

        times = self._in_turn(
            {"ours": timing.timed(start, after=clear), **self._limits("memcpy", self._bytes)},
            lambda: {"peer": theirs(cached=False), "DCP's cached stager": theirs(cached=True)},
        )
        details = self._memory() | {"a rank's own pieces, MiB": self._bytes // shapes.RANKS >> 20}
        others = _only(times, "DCP's cached stager")
        return [
            Row(
                "async_stall", times["ours"], times["peer"], _best(times, "memcpy"), others, details
            )
        ]

    def overlap(self) -> list[Row]:
        third = workload.sharded(shapes.llama(self._settings.size / 3), ROWS, self._mesh)
        return overlap.measure(self._settings, third, f"{self._daemon.url}/run")

    def snapshot(self) -> list[Row]:
        state = workload.sharded(self._shapes, ROWS, self._mesh)
        return preemption.snapshots(self._settings, state, self._bytes)

    def prepare(self) -> list[Row]:
        state = workload.sharded(self._shapes, ROWS, self._mesh)
        return overlap.first_save(self._settings, state, f"{self._daemon.url}/run")

    def training(self) -> list[Row]:
        """What one asynchronous save adds to a loop that keeps every core busy."""
        state = workload.sharded(self._shapes, ROWS, self._mesh)
        passes = workload.training_passes(40 * self._settings.size)

        def loop(
            start: Callable[[], object], wait: Callable[[], object], clear: Callable[[], object]
        ) -> Contender:
            def work() -> None:
                start()
                passes()
                wait()

            return timing.timed(work, after=clear)

        def theirs() -> dict[str, Contender]:
            saver = peers.DcpAsync(self._theirs, state, cached=False)
            return {"peer": loop(saver.start, saver.wait, saver.clear)}

        times = self._in_turn(
            {"alone": loop(int, int, int), "ours": loop(*self._saving_async(state))}, theirs
        )
        alone = median(times["alone"])
        ours, peer = ([seconds - alone for seconds in times[name]] for name in ("ours", "peer"))
        return [Row("async_slowdown", ours, peer, details={"the loop alone, s": round(alone, 2)})]

    def soak(self) -> list[Row]:
        """200 saves of a twentieth of the workload, in turn synchronous and asynchronous."""
        state = workload.sharded(shapes.llama(self._settings.size / 20), ROWS, self._mesh)
        joined = [self._join(keep_last=2), self._join(keep_last=2, transport="grpc")]
        times, details = [], {}
        for number in range(1, 201):
            checkpointer = joined[number // 2 % 2]
            save = checkpointer.save if number % 2 else checkpointer.save_async
            extra = {"data": tiepoint.PerRank(number + checkpointer.rank)}
            call = functools.partial(save, f"step-{number}", state, extra=extra)
            times.append(timing.timed(call, after=checkpointer.wait)())
            if number in (20, 100, 200):
                checkpointer.latest()
                details[f"a rank after {number}"] = machine.usage(os.getpid())
                details[f"the daemon after {number}"] = machine.usage(self._daemon.pid)
        return [
            Row(
                "soak",
                times[::2],
                details=dict(sorted(details.items(), key=lambda item: item[0][0])),
            )
        ]

    def _join(self, target: Path | str | None = None, **options: Any) -> tiepoint.Checkpointer:
        return self._exits.enter_context(
            tiepoint.Checkpointer(target or f"{self._daemon.url}/run", **options)
        )

    def _in_turn(
        self, ours: dict[str, Contender], theirs: Callable[[], dict[str, Contender]]
    ) -> dict[str, Times]:
        return timing.in_turn(
            ours | (theirs() if self._settings.peers else {}), self._settings.runs
        )

    def _limits(self, kind: str, size: int, path: Path | str | None = None) -> dict[str, Contender]:
        path = path or self._settings.folder / "limit"
        counts = _STREAMS if kind == "grpc" else _THREADS
        return {f"{kind} {count}": timing.limit(kind, size, count, path) for count in counts}

    def _watching_memory(self, work: Callable[[], object]) -> Callable[[], None]:
        def watched() -> None:
            machine.reset_peak()
            before = machine.peak_mib(os.getpid())
            work()
            self._added.setdefault(str(id(work)), machine.peak_mib(os.getpid()) - before)

        return watched

    def _memory(self) -> dict[str, Any]:
        return {
            "most that a first save added to a rank, MiB": max(
                timing.gather(max(self._added.values()))
            ),
            "daemon's peak, MiB": machine.peak_mib(self._daemon.pid),
        }

    def _check_and_remove(self, state: State) -> Callable[[], None]:
        check = _once(lambda: workload.check_file(self._saved, state), self._saved)

        def work() -> None:
            check()
            timing.remove(self._saved)

        return work

    def _saving(
        self, checkpointer: tiepoint.Checkpointer, state: State, model: Any = None, **options: Any
    ) -> Contender:
        model = workload.with_head(state) if model is None else model
        save = self._watching_memory(lambda: checkpointer.save("timed", model, **options))
        return timing.timed(save, after=self._check_and_remove(state))

    def _saving_async(self, state: State) -> tuple[Callable[[], object], ...]:
        """Start, wait, and wait and clear."""
        checkpointer, model = self._join(), workload.with_head(state)
        remove = self._check_and_remove(state)

        def clear() -> None:
            checkpointer.wait()
            remove()

        return (
            self._watching_memory(lambda: checkpointer.save_async("timed", model)),
            checkpointer.wait,
            clear,
        )


def _once(check: Callable[[], None], folder: Path) -> Callable[[], None]:
    """For a check that takes many times as long as the run, and fills the page cache."""

    @functools.cache
    def run() -> None:
        check()
        timing.evict(folder)

    return run


def _best(times: dict[str, Times], kind: str) -> Times:
    return fastest(*(runs for name, runs in times.items() if name.startswith(kind)))


def _only(times: dict[str, Times], name: str) -> dict[str, Times]:
    return {name: times[name]} if times[name] else {}


def main(exchange: Path) -> None:
    group, settings, daemon = pickle.loads(exchange.read_bytes())
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    with contextlib.ExitStack() as exits:
        rows = getattr(Groups(settings, daemon, exits), group)()
    timing.on_first_rank(lambda: exchange.write_bytes(pickle.dumps(rows)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
