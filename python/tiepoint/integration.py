"""What an integration with a training library needs beside a Checkpointer and a Reader."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Mapping
from typing import Any

from tiepoint._core.checkpoint_path import CheckpointPath, files_in
from tiepoint._errors import UsageError, warn
from tiepoint._results import Info
from tiepoint._save.future import SaveFuture
from tiepoint._save.gather import check as check_save

__all__ = ["CheckpointPath", "Options", "background", "check_save", "committed", "files_in", "warn"]

_OF_A_SAVE = ("ties", "aliases", "may_differ", "max_file_size", "names")
_OF_A_READER = ("timeout", "transport", "token")


class Options:
    """The user's options, sorted into the keywords of `save`, Checkpointer and `tiepoint.open`."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.for_save = {key: given[key] for key in given if key in _OF_A_SAVE}
        self.for_checkpointer = {key: given[key] for key in given if key not in _OF_A_SAVE}
        self.for_reader = {key: given[key] for key in given if key in _OF_A_READER}


def background(asynchronous: bool | None, overlap: bool) -> bool:
    """Whether an integration is to call `save_async`. `overlap` implies `asynchronous`."""
    if overlap and asynchronous is not None and not asynchronous:
        raise UsageError('a save with "overlap" is asynchronous; leave one of the two out')
    return bool(asynchronous or overlap)


def committed(save: concurrent.futures.Future[Info]) -> Info | None:
    """Waits for an asynchronous save. It gives None for one that failed, and leaves the failure to
    the Checkpointer, which raises it on all ranks at the same call."""
    assert isinstance(save, SaveFuture)
    save.join()
    return None if save.failure() else save.result()
