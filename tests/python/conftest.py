import itertools
import os
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

import tiepoint
from ending import Unwritten, daemon_at

# Every rank of every test is on this host, and nothing listens beyond loopback.
os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::tiepoint.CheckpointWarning")
    # Many tests save random bits.
    config.addinivalue_line("filterwarnings", "ignore:saved a NaN:tiepoint.CheckpointWarning")


class Daemon(NamedTuple):
    address: str
    root: Path


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    root = tmp_path_factory.mktemp("daemon")
    command = ["tiepointd", "--root", root, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Daemon(process.stdout.readline().split()[-1], root)
        finally:
            process.terminate()


_runs = itertools.count()


@pytest.fixture
def served(daemon):
    """The target of a new run on the daemon."""
    return f"grpc://{daemon.address}/run-{next(_runs)}"


@pytest.fixture
def unwritten(tmp_path):
    with daemon_at(tmp_path, "127.0.0.1:0", "--coordinate-only") as address:
        yield Unwritten(tmp_path, address)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture(params=["folder", "served"])
def target(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def ckpt(folder):
    """The Checkpointer of a process that is alone."""
    with tiepoint.Checkpointer(folder, timeout=60) as checkpointer:
        yield checkpointer


@pytest.fixture(scope="session")
def lazy_device():
    """PyTorch's lazy backend stands in for an accelerator. As on XLA, its tensors have no address,
    and moving a module there copies each parameter."""
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return torch.device("lazy:0")


@pytest.fixture
def forget_the_accelerator():
    """accelerate keeps its settings in the process, and refuses others."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(True)
    yield
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_raises():
    """A shell starts its background jobs with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
