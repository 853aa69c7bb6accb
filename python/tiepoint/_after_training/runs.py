"""`tiepoint runs`."""

from __future__ import annotations

import dataclasses
import datetime
import json
import os
from typing import Any

from tiepoint import _native
from tiepoint._core import arguments as _arguments
from tiepoint._reporting import issue_messages


@dataclasses.dataclass(frozen=True)
class RunInfo:
    """The summary of a run.

    Attributes:
        name: Its path below what was searched, or "." for that itself.
        target: What `tiepoint.open` takes for it.
        checkpoints: How many it has.
        damaged: How many of those have a missing or truncated file, or an unreadable manifest.
        size: The bytes in their files.
        state_size: The part of `size` that is optimizer state and `extra`.
        last: The name of the newest commit on its line. `step` and `time` are that commit's.
        trainer: The job that holds the run now, as it has described itself.
        saving: The names of the saves under way.
        error: Why the folder could not be read. Then only `name` and `target` hold.
    """

    name: str
    target: str
    checkpoints: int
    damaged: int
    size: int
    state_size: int
    last: str | None
    step: int | None
    time: datetime.datetime | None
    trainer: str | None
    saving: list[str]
    error: str | None


def runs(
    target: _arguments.Target, *, timeout: float = 600, token: str | None = None
) -> list[RunInfo]:
    """The runs at any depth of a folder, of s3://BUCKET/PREFIX or of grpc://HOST:PORT, by name."""
    options, root = _arguments.connect_options(timeout, "auto", token), _arguments.target(target)
    found = json.loads(_native.runs_as_json(os.fsencode(root), options))
    issue_messages(options)
    return [_info_from(root, run) for run in found["runs"]]


def _info_from(root: str, run: dict[str, Any]) -> RunInfo:
    last = run["last"] or {}
    # Python 3.10 does not take a Z.
    time = last and datetime.datetime.fromisoformat(last["time"].replace("Z", "+00:00"))
    return RunInfo(
        name=run["name"],
        target=root if run["name"] == "." else f"{root.rstrip('/')}/{run['name']}",
        checkpoints=run["checkpoints"],
        damaged=run["damaged"],
        size=run["size"],
        state_size=run["state_size"],
        last=last.get("name"),
        step=last.get("step"),
        time=time or None,
        trainer=run["trainer"] and run["trainer"]["who"],
        saving=[save["name"] for save in run["saves"]],
        error=run.get("error"),
    )
