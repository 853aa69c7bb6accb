"""How `tiepoint export` is to publish a checkpoint whose files have the names in memory."""

from __future__ import annotations

import importlib.util
import json
from typing import Any

from tiepoint._errors import NotFoundError, listing
from tiepoint._load.source import Source, Stored
from tiepoint._results import qualified


def assemblies_for(source: Source) -> tuple[bytes, list[str]]:
    """A serialised TensorTable of assemblies, and remarks on what stays as it is."""
    table, remarks = b"", []
    if source.checkpoint.has_assemblies() or not all(
        map(importlib.util.find_spec, ("torch", "transformers"))
    ):
        return table, remarks
    for part in ["", *source.info.parts]:
        try:
            config = json.loads(source.checkpoint.read_file(qualified(part, "config.json")))
        except (NotFoundError, ValueError):
            continue
        if isinstance(config, dict) and "model_type" in config and "auto_map" not in config:
            table += _of_model(part, config, source.tensors[part], remarks)
    return table, remarks


def _of_model(
    part: str, config: dict[str, Any], stored: dict[str, Stored], remarks: list[str]
) -> bytes:
    # transformers 4 held and saved every model under its published names.
    if str(config.get("transformers_version", "4.")).split(".")[0] in ("2", "3", "4"):
        return b""
    import torch
    import transformers

    from tiepoint._adapters.transformers import names

    try:
        kind = getattr(transformers, config["architectures"][0])
        with torch.device("meta"):
            model = kind(kind.config_class.from_dict(config))
    except Exception as error:  # A config can fail in any way, and must not cost the export.
        remarks.append(f"kept the stored names, as transformers cannot build the model: {error!r}")
        return b""
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if any(shapes.get(name) != tensor.shape for name, tensor in stored.items()):
        return b""  # They are not the names in memory, as after an import.
    tied = {n for name, t in stored.items() if t.kept_name != name for n in (name, t.kept_name)}
    made, left = names.publish(model, {name: t[:2] for name, t in stored.items()}, tied)
    if made and all(shapes.get(name) == assembly.shape for name, assembly in made.items()):
        left |= dict.fromkeys(made, "nothing shows whether its rows are in published order")
        made = {}
    if left:
        remarks.append(f"kept {listing(list(left))} as stored: {next(iter(left.values()))}")
    return b"".join(assembly.native().as_table(part, name) for name, assembly in made.items())
