"""Two torchrun agents on loopback, each standing for a node with one worker of restarted_job.py."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import tiepoint

JOB = Path(__file__).parent / "jobs" / "restarted_job.py"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Agents(contextlib.ExitStack):
    """`backend` is "static", "c10d", or "unshared": c10d with a new store for each restart."""

    def __init__(self, backend, target, signals, *arguments, job=JOB):
        super().__init__()
        self.job = job
        self.backend, self.target, self.signals = backend, target, signals
        self.arguments, self.port, self.agents = arguments, free_port(), {}

    def __enter__(self):
        if self.backend != "static":
            from torch.distributed import TCPStore

            # The agents' own rendezvous is held here, so that either of them can be replaced.
            self.store = TCPStore("127.0.0.1", 0, is_master=True)
            self.port = self.store.port
        return super().__enter__()

    def start(self, node):
        words = ["torchrun", "--nnodes=2", "--max-restarts=3", "--local-addr=127.0.0.1"]
        if self.backend == "static":
            words += [f"--node-rank={node}", "--master-addr=127.0.0.1"]
            words += [f"--master-port={self.port}"]
        else:
            words += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self.port}"]
            words += ["--rdzv-id=job", "--rdzv-conf=is_host=0,keep_alive_interval=2"]
        environment = os.environ | {"TEST_NODE": str(node)}
        environment["PYTHONPATH"] += f":{Path(__file__).parent}"
        environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = str(int(self.backend == "unshared"))
        words += [self.job, self.target, self.signals, *self.arguments]
        self.agents[node] = self.enter_context(subprocess.Popen(words, env=environment))
        self.callback(self.agents[node].terminate)

    def run_first_launch(self):
        for node in range(2):
            self.start(node)
        deadline = time.monotonic() + 120
        while not all((self.signals / f"waiting-{node}").exists() for node in range(2)):
            assert time.monotonic() < deadline
            assert all(agent.poll() is None for agent in self.agents.values())
            time.sleep(0.05)

    def kill_worker(self, node):
        os.kill(int((self.signals / f"waiting-{node}").read_text()), signal.SIGKILL)

    def crash(self, node):
        self.kill_worker(node)
        # A static agent restarts only when its own worker fails.
        if self.backend == "static":
            self.fail_worker(1 - node)

    def replace(self, node):
        self.agents[node].kill()
        self.agents[node].wait()
        with contextlib.suppress(ProcessLookupError):
            self.kill_worker(node)
        self.start(node)
        self.fail_worker(1 - node)

    def fail_worker(self, node):
        """As its next collective would."""
        (self.signals / f"fail-{node}").touch()

    def assert_resumed(self):
        """Returns the restart counts that the last workers were given."""
        assert [agent.wait(120) for agent in self.agents.values()] == [0, 0]
        run = tiepoint.open(self.target)
        assert [info.step for info in run.list()] == [1, 2, 3]
        assert run.load().model["w"].tolist() == [3, 3]
        return sorted(int((self.signals / f"done-{rank}").read_text()) for rank in range(2))
