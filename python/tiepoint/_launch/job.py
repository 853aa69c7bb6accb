"""Joins the job that the arguments and the launcher describe."""

from __future__ import annotations

import collections
import dataclasses
import os
from pathlib import Path

from tiepoint import _native
from tiepoint._core import arguments as _arguments
from tiepoint._errors import UsageError
from tiepoint._launch import jax_processes, launchers as _launch, rendezvous as _rendezvous

PROGRAMS = Path(__file__).parent.parent / "_bin"
_INT32_MAX = 2**31 - 1

# A launch may make one Checkpointer after another for a run, and each is a job of its own.
_jobs_begun: collections.Counter[tuple[str, str, int]] = collections.Counter()


def identify(rank: int | None, world_size: int | None) -> _launch.Launch:
    """What the launcher says, as far as the caller does not say otherwise."""
    launch = _launch.detect()
    is_explicit = rank is not None or world_size is not None
    if world_size is not None:
        world_size = _arguments.integer(world_size, "world_size", 1, _INT32_MAX)
        if world_size != launch.world_size:
            if rank is None and world_size > 1:
                raise UsageError(f"world_size={world_size} is not the launcher's; pass rank= too")
            # Within a larger launch, MASTER_ADDR need not be the host of this job's rank 0.
            host = launch.host if launch.world_size == 1 else ""
            launch = _launch.Launch(
                world_size=world_size, single_host=launch.single_host, host=host
            )
    elif rank is not None and rank != launch.rank:
        raise UsageError(f"rank={rank!r} is not the launcher's; pass world_size= too")
    given = launch.rank if rank is None else rank
    checked = _arguments.integer(given, "rank", 0, launch.world_size - 1)
    return dataclasses.replace(launch, rank=checked, is_explicit=is_explicit)


def join(
    target: str, launch: _launch.Launch, options: _native.JobOptions, timeout: float
) -> _native.Checkpointer:
    """`options` has what the caller gave, and gets the rest."""
    rank, world_size = launch.rank, launch.world_size
    options.rank, options.world_size = rank, world_size
    options.single_host = launch.single_host or world_size == 1
    options.advertised_host = launch.host
    is_daemon = target.startswith(("grpc://", "grpcs://"))
    broadcast = None
    # Ranks that the caller both numbers and names need not be of one launch. For any others the
    # caller's id is not enough, since a restart repeats the arguments.
    is_callers = bool(options.job_id) and launch.is_explicit
    if world_size == 1 or (is_callers and is_daemon):
        pass
    elif launch.is_of_jax:
        broadcast = jax_processes.meeting(rank, timeout)
    elif launch.store is not None:
        broadcast = _rendezvous.through_store(
            launch.store, target, options.job_id, rank, world_size, timeout
        )
    elif not is_daemon and not options.coordinator and "://" not in target:
        job_id = options.job_id if is_callers else options.job_id + launch.job_id
        broadcast = _rendezvous.through_folder(target, job_id, rank, world_size, timeout)
    elif launch.job_id and not is_callers:
        key = target if is_daemon else options.coordinator, options.job_id, rank
        _jobs_begun[key] += 1
        options.job_id += f"{launch.job_id}-{_jobs_begun[key]}"
    return _native.Checkpointer.join(os.fsencode(target), options, broadcast)
