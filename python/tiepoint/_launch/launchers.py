"""Who this process is in its job, as torch.distributed, JAX or the launcher's environment tells."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from tiepoint._errors import UsageError
from tiepoint._launch import jax_processes

# Slurm numbers its batch, extern and interactive steps from here. They have no tasks of their own.
_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0

# Connections to torchrun's store, by process, host and port. A forked child makes its own.
_agent_stores: dict[tuple[int, str, int], Any] = {}


@dataclasses.dataclass(frozen=True)
class Launch:
    """Attributes:

    job_id: The launcher's name for this launch, if it has one that the next will not reuse.
    single_host: Whether all ranks are known to share a host.
    host: The address at which the others reach rank 0, if the launcher gives one.
    store: Gives the key-value store that all ranks share, if there is one. It may hold what
        earlier launches left.
    is_of_jax: Whether the ranks are JAX's processes, which have a store of their own.
    is_explicit: Whether the caller gave the rank or the world size.
    """

    rank: int = 0
    world_size: int = 1
    job_id: str = ""
    single_host: bool = False
    host: str = ""
    store: Callable[[], Any] | None = None
    is_of_jax: bool = False
    is_explicit: bool = False


def detect(environment: Mapping[str, str] = os.environ) -> Launch:
    launchers = (_torchrun, _paddle, _mpirun, _slurm)
    launch = next(filter(None, (launcher(environment) for launcher in launchers)), Launch())
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        world_size = distributed.get_world_size()
        if world_size != launch.world_size:
            launch = Launch()
        launch = dataclasses.replace(
            launch,
            rank=distributed.get_rank(),
            world_size=world_size,
            store=distributed.distributed_c10d._get_default_store,
        )
    elif (state := jax_processes.joined()) is not None:
        jax = sys.modules["jax"]
        host = state.coordinator_address.rpartition(":")[0].strip("[]")
        return Launch(
            jax.process_index(), jax.process_count(), single_host=_is_loopback(host), is_of_jax=True
        )
    # By PyTorch's convention this is rank 0's host, under any launcher.
    master = environment.get("MASTER_ADDR", launch.host)
    if _is_loopback(master):
        counts_hosts = "LOCAL_WORLD_SIZE" in environment or launch.job_id
        is_single = launch.single_host or not counts_hosts
        return dataclasses.replace(launch, single_host=is_single, host="")
    return dataclasses.replace(launch, host=master)


def _is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def _number(environment: Mapping[str, str], name: str) -> int:
    text = environment.get(name, "")
    if not text.isdecimal():
        raise UsageError(f"the environment variable {name} must be a number, not {text!r}")
    return int(text)


def _ranks(environment: Mapping[str, str], rank: str, size: str, local_size: str) -> Launch | None:
    if not environment.get(rank) or not environment.get(size):
        return None
    world_size = _number(environment, size)
    single_host = environment.get(local_size) == str(world_size)
    return Launch(_number(environment, rank), world_size, single_host=single_host)


def _torchrun(environment: Mapping[str, str]) -> Launch | None:
    launch = _ranks(environment, "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    shares_store = environment.get("TORCHELASTIC_USE_AGENT_STORE")
    if launch is None or shares_store is None:
        return launch
    if shares_store != "True":
        # The agents then agree on a new port for each restart. Their restart counts differ.
        return dataclasses.replace(launch, job_id=f"torchrun-{environment.get('MASTER_PORT')}")

    def agent_store() -> Any:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        host, port = environment["MASTER_ADDR"], _number(environment, "MASTER_PORT")
        key = os.getpid(), host, port
        if key not in _agent_stores:
            _agent_stores.setdefault(key, TCPStore(host, port))
        return _agent_stores[key]

    return dataclasses.replace(launch, store=agent_store)


def _paddle(environment: Mapping[str, str]) -> Launch | None:
    launch = _ranks(environment, "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_SIZE")
    if launch is None:
        return None
    first = environment.get("PADDLE_TRAINER_ENDPOINTS", "").partition(",")[0]
    return dataclasses.replace(launch, host=first.rpartition(":")[0])


def _mpirun(environment: Mapping[str, str]) -> Launch | None:
    launch = _ranks(
        environment, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"
    ) or _ranks(environment, "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
    if launch is None:
        return None
    # srun sets the PMI variables too, and says more.
    if "OMPI_COMM_WORLD_RANK" not in environment and "MPI_LOCALNRANKS" not in environment:
        launch = _slurm(environment) or launch
    job_id = launch.job_id or environment.get("PMIX_NAMESPACE") or environment.get("PMI_KVSNAME")
    return dataclasses.replace(launch, job_id=job_id or "")


def _slurm(environment: Mapping[str, str]) -> Launch | None:
    step = environment.get("SLURM_STEP_ID", "")
    if not step.isdecimal() or int(step) >= _FIRST_SPECIAL_SLURM_STEP:
        return None
    size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in environment else "SLURM_NTASKS"
    launch = _ranks(environment, "SLURM_PROCID", size, "SLURM_STEP_TASKS_PER_NODE")
    if launch is None:
        return None
    job, restarts = environment.get("SLURM_JOB_ID"), environment.get("SLURM_RESTART_COUNT", "0")
    return dataclasses.replace(launch, job_id=f"slurm-{job}.{step}-{restarts}")
