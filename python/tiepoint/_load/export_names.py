"""How `tiepoint export` is to publish a checkpoint whose files have the names in memory."""

from __future__ import annotations

from typing import Any

from tiepoint._core import frameworks
from tiepoint._errors import listing
from tiepoint._load.source import Source


def assemblies_for(source: Source) -> tuple[bytes, list[str]]:
    """A serialised TensorTable of assemblies, and remarks on what stays as it is."""
    table = b""
    remarks: list[str] = []
    if source.checkpoint.has_assemblies():
        return table, remarks
    for part in ["", *source.info.parts]:
        config = source.config(part)
        # transformers 4 held and saved every model under its published names.
        if _writer_of(config) < 5 or "auto_map" in config:
            continue
        if not all(map(frameworks.is_installed, ("torch", "transformers"))):
            remarks.append(
                "kept the stored names, since only transformers knows the published ones"
            )
            continue
        tensors = source.tensors[part]
        kinds = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
        tied = {
            n for name, t in tensors.items() if t.kept_name != name for n in (name, t.kept_name)
        }
        made, left = frameworks.named("torch").publish_stored(config, kinds, tied)
        table += b"".join(assembly.native().as_table(part, name) for name, assembly in made.items())
        if left:
            remarks.append(f"kept {listing(list(left))} as stored: {next(iter(left.values()))}")
    return table, remarks


def _writer_of(config: dict[str, Any]) -> int:
    """The major version of the transformers that wrote it, or 0."""
    major = str(config.get("transformers_version")).split(".")[0]
    return int(major) if major.isdecimal() else 0
