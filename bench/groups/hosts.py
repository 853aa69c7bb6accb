"""Saves from four hosts without a daemon, to a fast store that they share, or to MinIO."""

from __future__ import annotations

import functools
import math
import os
import pickle
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import tiepoint
from bench import machine, network, peers, shapes, timing
from bench.results import Row
from bench.settings import Settings
from bench.workload import State

_HOSTS = 4
# The tensors fall into 17 files of at most this, or of one tensor.
_FILE_SIZE = 48 << 20


def _whole(number: int, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.arange(math.prod(shape), dtype=torch.int32).add_(number).view(shape).float()


def _state(layout: str, sizes: shapes.Shapes) -> State:
    ranks = dist.get_world_size()
    if layout == "ZeRO":
        return _flat_ranges(sizes)
    mesh = _mesh({"rows": (ranks,), "HSDP": (2, ranks // 2)}.get(layout, (_HOSTS, ranks // _HOSTS)))
    state = {}
    for number, (name, shape) in enumerate(sizes.items()):
        placements: list[Placement] = [_StridedShard(0, split_factor=ranks // _HOSTS), Shard(0)]
        if layout == "rows":
            placements = [Shard(0)]
        elif layout == "HSDP":
            placements = [Replicate(), Shard(0)]
        elif len(shape) == 1:
            placements = [Shard(0), Replicate()]
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            placements = [Shard(0), Shard(1)]
        spread = distribute_tensor(_whole(number, shape), mesh, placements, src_data_rank=None)
        state[name] = spread.clone()
    return state


@functools.cache
def _mesh(shape: tuple[int, ...]) -> DeviceMesh:
    return init_device_mesh("cpu", shape)


def _flat_ranges(sizes: shapes.Shapes) -> State:
    each = math.ceil(sum(map(math.prod, sizes.values())) / dist.get_world_size())
    begin, state = dist.get_rank() * each, {}
    for number, (name, shape) in enumerate(sizes.items()):
        first, last = max(begin, 0), min(begin + each, math.prod(shape))
        if first < last:
            own = _whole(number, shape).view(-1)[first:last].clone()
            state[name] = tiepoint.Shard.flat(own, shape, first)
        begin -= math.prod(shape)
    return state


class _Saver:
    def __init__(self, checkpointer: tiepoint.Checkpointer, sizes: shapes.Shapes) -> None:
        self._checkpointer, self._sizes = checkpointer, sizes
        self.crossing = 0.0

    def timed(self, state: State, **options: Any) -> timing.Contender:
        save = timing.timed(lambda: self._checkpointer.save("timed", state, **options))
        check = functools.cache(self._check)

        def run() -> float:
            dist.barrier()
            before = machine.received_bytes()
            seconds = save()
            received = timing.gather(machine.received_bytes() - before)
            ranks_on_a_host = dist.get_world_size() // _HOSTS
            self.crossing = sum(received) / ranks_on_a_host / (2 * shapes.total_bytes(self._sizes))
            timing.on_first_rank(check)
            timing.on_first_rank(lambda: self._checkpointer.delete("timed"))
            return seconds

        return run

    def _check(self) -> None:
        expected = {name: _whole(i, shape) for i, (name, shape) in enumerate(self._sizes.items())}
        found = tiepoint.open(self._checkpointer._target).load("timed").model
        if not all(torch.equal(found[name], tensor) for name, tensor in expected.items()):
            raise AssertionError("the checkpoint differs")


def _rows(settings: Settings, store: Path, bucket: str) -> list[Row]:
    sizes, theirs = shapes.narrow_llama(settings.size), store / "peer"
    is_doubled = dist.get_world_size() > _HOSTS
    with tiepoint.Checkpointer(store / "run") as checkpointer:
        saver, state = _Saver(checkpointer, sizes), _state("rows", sizes)
        in_many_files = saver.timed(state, max_file_size=round(_FILE_SIZE * settings.size))
        contenders = {"one file": saver.timed(state), "ours": in_many_files}
        if settings.peers:
            contenders["peer"] = peers.dcp_sharded(theirs, lambda: state)
        times = timing.in_turn(contenders, settings.runs)
        details = {"bytes on the links": f"{saver.crossing:.2%}"}
        for layout in ("HSDP", "FSDP2 over tensor parallel", "ZeRO") if is_doubled else ():
            saver.timed(_state(layout, sizes))()
            details[f"the same under {layout}"] = f"{saver.crossing:.2%}"
    name = "save_hosts_two_ranks" if is_doubled else "save_hosts"
    rows = [Row(name, times["ours"], times["peer"], details=details)]
    if not is_doubled:
        rows.append(Row("save_hosts_one_file", times["one file"], times["peer"]))
        sizes = {f"w{i}": (8192, 4096) for i in range(math.ceil(3 * settings.size))}
        with tiepoint.Checkpointer(f"{bucket}/ours") as checkpointer:
            saver, state = _Saver(checkpointer, sizes), _state("rows", sizes)
            times = timing.in_turn({"ours": saver.timed(state)}, settings.runs)
        stores_link = [network.seconds_on_link(2 * shapes.total_bytes(sizes))]
        details = {"bytes that the ranks' hosts receive": f"{saver.crossing:.2%}"}
        rows.append(Row("save_hosts_s3", times["ours"], limit=stores_link, details=details))
    return rows


def _be_rank(exchange: Path, store: Path) -> None:
    settings = pickle.loads(exchange.read_bytes())
    dist.init_process_group("gloo")
    rows = _rows(settings, store, os.environ["TIEPOINT_TEST_S3"])
    timing.on_first_rank(lambda: (store / "rows.pickle").write_bytes(pickle.dumps(rows)))
    dist.destroy_process_group()


def _measure(exchange: Path, ranks: int) -> list[Row]:
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as store,
        network.Network(network.MEGABITS) as net,
    ):
        hosts, storage_host = [net.add_host() for _ in range(_HOSTS)], net.add_host()
        Path(store, "minio", os.environ["TIEPOINT_TEST_S3"].removeprefix("s3://")).mkdir(
            parents=True
        )
        address = f"{storage_host.address}:9000"
        environment = os.environ | {
            "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CI_CD": "1",
            "AWS_ENDPOINT_URL": f"http://{address}",
            "no_proxy": "*",
            "MASTER_ADDR": hosts[0].address,
            "MASTER_PORT": "29500",
            "WORLD_SIZE": str(ranks),
            "GLOO_SOCKET_IFNAME": "eth0",
            "OMP_NUM_THREADS": "1",
        }
        minio = ["minio", "server", "--quiet", f"--certs-dir={store}/certs", f"--address={address}"]
        storage_host.start(*minio, f"{store}/minio", env=environment)
        processes = [
            hosts[rank * _HOSTS // ranks].start(
                *(sys.executable, "-m", "bench.groups.hosts", exchange, store),
                env=environment | {"RANK": str(rank)},
            )
            for rank in range(ranks)
        ]
        if any(process.wait() for process in processes):
            raise AssertionError("a rank failed")
        rows: list[Row] = pickle.loads(Path(store, "rows.pickle").read_bytes())
        return rows


if __name__ == "__main__":
    path = Path(sys.argv[1])
    if len(sys.argv) == 3:
        _be_rank(path, Path(sys.argv[2]))
    else:
        path.write_bytes(pickle.dumps([*_measure(path, _HOSTS), *_measure(path, 2 * _HOSTS)]))
