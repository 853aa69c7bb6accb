"""Imports a checkpoint of Orbax's: the folder of one step, or of one tree."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tiepoint._core import frameworks
from tiepoint._core.checkpoint_path import CheckpointPath
from tiepoint._errors import NotFoundError, UsageError
from tiepoint._importers.destination import importing_into
from tiepoint._results import Info

# The files that mark the folders of a tree and of a step.
_OF_TREE, _OF_STEP = "_METADATA", "_CHECKPOINT_METADATA"


def is_orbax_format(source: Path) -> bool:
    is_marked = any((source / name).is_file() for name in (_OF_TREE, _OF_STEP))
    return is_marked or (
        any(source.glob(f"*/{_OF_STEP}")) and not any(source.glob("*.safetensors"))
    )


def run(
    path: Path,
    checkpoint: str,
    model_key: str | None,
    saving: dict[str, Any],
    options: dict[str, Any],
) -> Info:
    """A step's items that are no trees, such as JSON, are attached as files."""
    place, name = CheckpointPath.as_named(checkpoint), path.resolve().name
    if ".orbax-checkpoint-tmp" in str(path.resolve()):
        raise UsageError(f"Orbax has not finished writing {str(path)!r}; import an earlier step")
    if steps := [
        one.parent for one in path.glob(f"*/{_OF_STEP}") if not (path / _OF_STEP).exists()
    ]:
        last = max(steps, key=lambda step: (len(step.name), step.name))
        raise UsageError(f"{str(path)!r} holds steps of Orbax's; give one, such as {str(last)!r}")
    folders = [path] if (path / _OF_TREE).exists() else sorted(filter(Path.is_dir, path.iterdir()))
    items = {folder.name: folder for folder in folders if (folder / _OF_TREE).exists()}
    if not items:
        raise NotFoundError(f"{str(path)!r} holds no tree of arrays, so there is nothing to import")
    try:
        model, extra = frameworks.named("jax").read_orbax(items, model_key)
    except ImportError as error:
        raise UsageError(
            f"Orbax reads {str(path)!r} for us ({error}); pip install orbax-checkpoint"
        ) from error
    files = {f"orbax/{folder.name}": folder for folder in folders if folder.name not in items}
    if saving["step"] is None and name.isdecimal():
        saving = saving | {"step": int(name)}
    with importing_into(place.run, [path, *folders], options) as ckpt:
        return ckpt.save(place.name, model, extra=extra, files=files, **saving)
