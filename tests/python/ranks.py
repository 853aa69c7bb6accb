"""Runs a function on several ranks: on threads, or in new processes that share a gloo group."""

import concurrent.futures
import datetime
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import subprocess
import tempfile
import traceback
import uuid
import warnings
from pathlib import Path

import tiepoint

# Workers are forked from a server that has imported these, which saves seconds for each.
PRELOADED = [
    "pytest",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.tensor.parallel",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
]
_processes = multiprocessing.get_context("forkserver")


def on_threads(target, world_size, body, **options):
    """Returns body(checkpointer) of each rank of a new job."""
    options = {"world_size": world_size, "job_id": uuid.uuid4().hex, "timeout": 60} | options

    def run(rank):
        with tiepoint.Checkpointer(target, rank=rank, **options) as checkpointer:
            return body(checkpointer)

    with concurrent.futures.ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(run, range(world_size)))


def in_processes(world_size, body, *arguments, timeout=240):
    """Returns body(*arguments) of each rank of a new job, under torch.distributed."""
    _processes.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        workers = [
            _processes.Process(target=_work, args=(folder, rank, world_size, body, arguments))
            for rank in range(world_size)
        ]
        try:
            for worker in workers:
                worker.start()
            running = list(workers)
            while running and not any(worker.exitcode for worker in workers):
                assert multiprocessing.connection.wait([w.sentinel for w in running], timeout)
                running = [worker for worker in running if worker.exitcode is None]
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
        failures = "".join(path.read_text() for path in sorted(Path(folder).glob("*.failure")))
        assert not any(worker.exitcode for worker in workers), failures
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(world_size)]


def _work(folder, rank, world_size, body, arguments):
    import torch.distributed as dist

    warnings.simplefilter("ignore")
    warnings.simplefilter("error", tiepoint.CheckpointWarning)
    warnings.filterwarnings("ignore", "saved a NaN")
    try:
        dist.init_process_group(
            "gloo",
            init_method=f"file://{folder}/store",
            rank=rank,
            world_size=world_size,
            timeout=datetime.timedelta(seconds=180),
        )
        Path(folder, str(rank)).write_bytes(pickle.dumps(body(*arguments)))
        dist.barrier()
        dist.destroy_process_group()
    except BaseException:
        Path(folder, f"{rank}.failure").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)


def command(*words, check=True, timeout=240, **options):
    """Runs a program, and ends everything that it started if it takes too long."""
    with subprocess.Popen(
        list(map(str, words)),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    ) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    assert not check or process.returncode == 0, output + errors
    return subprocess.CompletedProcess(words, process.returncode, output, errors)


def torchrun(world_size, *words, **options):
    launcher = ["torchrun", f"--nproc-per-node={world_size}", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return command(*launcher, *rendezvous, *words, **options)
