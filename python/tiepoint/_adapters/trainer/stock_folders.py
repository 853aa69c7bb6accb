"""What the stock Trainer and accelerate write into a checkpoint's folder."""

from __future__ import annotations

import io
import os
import re
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path

from tiepoint._native import weights_format

STATE_FILE = "trainer_state.json"
ARGUMENTS_FILE = "training_args.bin"
# It says that a save is under way, and may be all that a folder holds.
_MARKER = "checkpoint-is-incomplete.txt"
_FSDP = re.compile(r"pytorch_model_fsdp(_rank\d+)?\.bin|pytorch_model_fsdp_0")
_OTHERS = re.compile(
    r"(adapter_|generation_)?config\.json|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth"
    r"|optimizer(_0_rank\d+)?\.bin|(pytorch_model_fsdp|optimizer)_0/(\.metadata|__\d+_\d+\.distcp)"
    r"|global_step\d+/\w+_(model|optim)_states\.pt"
)
_ACCELERATE = re.compile(r"random_states_\d+\.pkl|(optimizer|scheduler)(_\d+)?\.bin")

_REFUSAL = """none, on purpose.

This folder is a Tiepoint checkpoint, whose optimizer state the stock Trainer cannot read. Resume it
with tiepoint.transformers.Trainer. To go back to the stock Trainer, resume it once with this class,
which writes stock checkpoints:

    class BackToStock(tiepoint.transformers.Trainer):
        _save_checkpoint = transformers.Trainer._save_checkpoint
"""


def _refusing_archive() -> bytes:
    """A file on which torch.load fails with our words. It quotes a byte order that it does not
    know, whereas for a bad pickle it advises weights_only=False."""
    records = {"data.pkl": "", "version": "3", "byteorder": _REFUSAL}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, text in records.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), text)
    return file.getvalue()


# Without these two files the stock Trainer would resume with a fresh optimizer, and say nothing.
STOCK_REFUSALS = dict.fromkeys(("optimizer.pt", "scheduler.pt"), _refusing_archive())


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def accelerates_state(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(_names_in(folder)) if _ACCELERATE.fullmatch(name)]


def is_accelerates(folder: Path) -> bool:
    return bool(accelerates_state(folder))


def is_trainers(folder: Path) -> bool:
    """Whether the stock Trainer finished a checkpoint here. It writes its state last."""
    names = _names_in(folder)
    return STATE_FILE in names and _is_begun(names)


def _is_begun(names: list[str]) -> bool:
    """One sign alone may be a user's file, or one that was changed and so outlived pruning."""
    has_weights = any(weights_format(name) or _FSDP.fullmatch(name) for name in names)
    return has_weights + (STATE_FILE in names) + (ARGUMENTS_FILE in names) >= 2


def trainers_files(folder: Path, processor_files: Callable[[], Collection[str]]) -> list[str]:
    """In an order of removal that can be taken up again after a crash. No link is among them."""
    names = _names_in(folder)
    marker = [_MARKER] if _MARKER in names else []
    if not _is_begun(names):
        return marker
    # The Trainer writes one format, so weights in a second are somebody's conversion.
    weights = "safetensors" if "safetensors" in map(weights_format, names) else "bin"
    found = [
        path.relative_to(folder).as_posix()
        for parent, _, files in os.walk(folder)
        for path in (Path(parent, file) for file in files)
        if not path.is_symlink()
    ]
    known = set(processor_files())
    if "README.md" in found and b"library_name: peft" in (folder / "README.md").read_bytes():
        known.add("README.md")
    if any(name.startswith("global_step") and _OTHERS.fullmatch(name) for name in found):
        known |= {"latest", "zero_to_fp32.py"}
    # The signs go last.
    return [
        *marker,
        *(name for name in found if name in known or _OTHERS.fullmatch(name)),
        *(name for name in found if weights_format(name) == weights or _FSDP.fullmatch(name)),
        *(name for name in (ARGUMENTS_FILE, STATE_FILE) if name in found),
    ]
