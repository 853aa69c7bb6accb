"""Uses an installed package beside other libraries, imported in the order given.

usage: installed_job.py FOLDER MODULE...
"""

import concurrent.futures
import importlib
import subprocess
import sys
from pathlib import Path

for name in sys.argv[2:]:
    importlib.import_module(name)

import numpy as np  # noqa: E402

import tiepoint  # noqa: E402


def call_through_grpcio():
    import grpc

    echo = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
    handlers = [grpc.method_handlers_generic_handler("Test", echo)]
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(1), handlers)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        assert channel.unary_unary("/Test/Echo")(b"hello", timeout=60) == b"hello"
    server.stop(None).wait()


def train_with_forked_workers(ckpt):
    import torch

    model, resumed = (torch.nn.Linear(256, 4096) for _ in range(2))
    optimizer, fresh = (torch.optim.Adam(m.parameters()) for m in (model, resumed))
    loader = torch.utils.data.DataLoader(
        torch.randn(8, 256), 2, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    for epoch in range(3):
        # The workers are forked while the last save runs, and the next ones run while they work.
        for index, batch in enumerate(loader):
            model(batch).square().mean().backward()
            optimizer.step()
            ckpt.save_async(f"step-{epoch}-{index}", model, optimizer=optimizer)
    for _ in loader:
        ckpt.load("latest", resumed, optimizer=fresh)
    assert resumed.weight.equal(model.weight)
    assert fresh.state[resumed.weight]["exp_avg"].equal(optimizer.state[model.weight]["exp_avg"])


def use(target):
    with tiepoint.Checkpointer(target, keep_last=2, timeout=60) as ckpt:
        ckpt.save("array", {"w": np.arange(6.0)})
        assert ckpt.load().model["w"].tolist() == [0, 1, 2, 3, 4, 5]
        if "torch" in sys.modules:
            train_with_forked_workers(ckpt)
        if "grpc" in sys.modules:
            call_through_grpcio()
        ckpt.save("last", {"w": np.ones(2)})
        # An error crosses the C++ runtime as an exception.
        try:
            ckpt.load("absent")
        except tiepoint.NotFoundError:
            pass
        else:
            raise AssertionError("a checkpoint that does not exist was loaded")
    subprocess.run(["tiepoint", "verify", f"{target}/last"], check=True)


folder = Path(sys.argv[1])
use(folder / "embedded")
command = ["tiepointd", "--root", folder / "daemon", "--listen", "127.0.0.1:0"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as daemon:
    try:
        use(f"grpc://{daemon.stdout.readline().split()[-1]}/run")
        daemon_maps = Path(f"/proc/{daemon.pid}/maps").read_text()
    finally:
        daemon.terminate()
print(daemon_maps, Path("/proc/self/maps").read_text())
