"""Lets the parts of Lightning that expect a file, and ask no strategy, open our folders.

Lightning has no hook for any of them, so each function is wrapped where it is looked up. A wrapper
leaves every other path to Lightning, and calls Lightning's code for the work itself.
"""

from __future__ import annotations

import functools
import os
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.io import torch_io
from lightning.pytorch import cli
from lightning.pytorch.core import saving
from lightning.pytorch.loggers import utilities as loggers

from tiepoint import LayoutError
from tiepoint._adapters.lightning import contents, folder, rest as _rest
from tiepoint._adapters.lightning.opened import Opened
from tiepoint.integration import warn


def install() -> None:
    saving.pl_load = _loading(saving.pl_load)
    torch_io.pl_load = _loading(torch_io.pl_load)
    cli.LightningCLI._parse_ckpt_path = _parsing(cli.LightningCLI._parse_ckpt_path)
    # Each logger's module has imported it by name, also those of other packages.
    stock = loggers._scan_checkpoints
    scan = _Scanning(stock)
    for module in list(sys.modules.values()):
        if type(module) is types.ModuleType and vars(module).get("_scan_checkpoints") is stock:
            vars(module)["_scan_checkpoints"] = scan


def _is_ours(path: Any) -> bool:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        return False
    is_latest = os.path.basename(path) == "latest" and not os.path.lexists(path)
    may_be = "://" in os.fspath(path) or os.path.isdir(path) or is_latest
    return may_be and not folder.is_stock(path)


def _loading(stock: Callable[..., Any]) -> Callable[..., Any]:
    """For load_from_checkpoint, and for Lightning's own strategies."""

    @functools.wraps(stock)
    def load(path_or_url: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
        if not _is_ours(path_or_url):
            return stock(path_or_url, map_location=map_location, weights_only=weights_only)
        opened = Opened(path_or_url)
        return contents.read(opened, {}, map_location, weights_only)

    return load


def _parsing(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    """LightningCLI builds the model from the hyperparameters in --ckpt_path."""

    @functools.wraps(stock)
    def parse(self: Any) -> None:
        command = self.config.get("subcommand")
        path = command and self.config[command].get("ckpt_path")
        if not _is_ours(path):
            stock(self)
            return
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(Opened(path).pickle())
            self.config[command]["ckpt_path"] = file.name
            try:
                stock(self)
            finally:
                self.config[command]["ckpt_path"] = path

    return parse


class _Copy(str):
    """The path of a checkpoint's copy. It compares as the checkpoint's own path, by which a logger
    knows the best one and what it has logged."""

    __slots__ = ("original",)
    original: str

    def __eq__(self, other: object) -> bool:
        return self.original == getattr(other, "original", other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce__(self) -> Any:
        return str, (str.__str__(self),)


class _Scanning:
    """A logger uploads one file for a checkpoint, so it gets a copy as Lightning would write it."""

    def __init__(self, stock: Callable[..., Any]) -> None:
        self._stock = stock
        # By each logger's record. A logger may upload in the background, so its copies stay until
        # it gets the next ones.
        self._copies: dict[int, tempfile.TemporaryDirectory[str]] = {}

    def __call__(self, checkpoint_callback: Any, logged_model_time: dict[str, float]) -> list[Any]:
        folders: dict[str, str] = {}

        def as_file(path: Any) -> Any:
            if not (path and os.path.isdir(path) and _is_ours(path)):
                return path
            folders[file := os.path.join(path, _rest.FILE)] = path
            return file

        shown = types.SimpleNamespace()
        for name in ("current_score", "best_model_score", "last_model_path", "best_model_path"):
            if hasattr(checkpoint_callback, name):
                value = getattr(checkpoint_callback, name)
                setattr(shown, name, as_file(value) if name.endswith("path") else value)
        best = getattr(checkpoint_callback, "best_k_models", {})
        shown.best_k_models = {as_file(path): score for path, score in best.items()}
        if not folders:
            return list(self._stock(checkpoint_callback, logged_model_time))
        logged = logged_model_time | {
            file: logged_model_time[path]
            for file, path in folders.items()
            if path in logged_model_time
        }
        found = self._stock(shown, logged)
        if found:
            if earlier := self._copies.get(id(logged_model_time)):
                earlier.cleanup()
            self._copies[id(logged_model_time)] = tempfile.TemporaryDirectory(prefix="tiepoint-")
        return [
            (time, self._copy(folders[p], logged_model_time) if p in folders else p, score, tag)
            for time, p, score, tag in found
        ]

    def _copy(self, path: str, record: object) -> _Copy:
        opened = Opened(path)
        whole = contents.read(opened, {}, "cpu", False if opened.is_trusted() else None)
        if contents.OPTIMIZERS in whole:
            try:
                whole[contents.OPTIMIZERS] = list(whole.pop(contents.OPTIMIZERS))
            except LayoutError as error:
                warn(f"the logger's copy of {path!r} has no optimizer state: {error}")
        place = tempfile.mkdtemp(dir=self._copies[id(record)].name)
        copy = _Copy(os.path.join(place, os.path.basename(path)))
        copy.original = path
        torch.save(whole, Path(copy))
        return copy
