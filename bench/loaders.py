"""Ways for one process to read a safetensors file. The tensors last until the context is left."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import fastsafetensors
import runai_model_streamer
import safetensors.torch

import tiepoint
from bench.workload import State


@contextlib.contextmanager
def _ours(path: Path) -> Iterator[State]:
    yield tiepoint.open(path.parents[1]).load(path.parent.name).model


@contextlib.contextmanager
def _safetensors(path: Path) -> Iterator[State]:
    # Its tensors map the file, and nothing has been read until they are copied.
    yield {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}


@contextlib.contextmanager
def _fastsafetensors(path: Path) -> Iterator[State]:
    with fastsafetensors.fastsafe_open([str(path)], nogds=True, device="cpu") as file:
        yield {name: file.get_tensor(name) for name in list(file.keys())}


@contextlib.contextmanager
def _runai(path: Path) -> Iterator[State]:
    with runai_model_streamer.SafetensorsStreamer() as streamer:
        streamer.stream_file(str(path))
        # It uses its buffer again.
        yield {name: tensor.clone() for name, tensor in streamer.get_tensors()}


ALL = {
    "ours": _ours,
    "safetensors": _safetensors,
    "fastsafetensors": _fastsafetensors,
    "runai-model-streamer": _runai,
}
