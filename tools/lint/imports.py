"""Fails if the Python package has an import cycle, or if its core imports an adapter."""

import ast
import graphlib
import sys
from collections.abc import Iterator
from pathlib import Path

_SOURCES = Path(__file__).resolve().parents[2] / "python"
# The public modules for one library each, and the folder that they draw on.
_ADAPTERS = tuple(
    f"tiepoint.{name}"
    for name in ("_adapters", "accelerate", "dcp", "lightning", "megatron", "transformers")
)


def _imported(path: Path) -> Iterator[tuple[str, ...]]:
    """For each name that the file imports anywhere, the modules that it may be or be in."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name,) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module}.{alias.name}", str(node.module)) for alias in node.names)


def main() -> None:
    files = {
        ".".join(path.relative_to(_SOURCES).with_suffix("").parts).removesuffix(".__init__"): path
        for path in _SOURCES.glob("tiepoint/**/*.py*")
        if path.suffix in (".py", ".pyi")
    }
    graph = {
        module: {next(filter(files.__contains__, names), "") for names in _imported(path)} - {""}
        for module, path in files.items()
    }
    faults = [
        f"{module} imports the adapter {other}"
        for module, imported in graph.items()
        for other in sorted(imported)
        if other.startswith(_ADAPTERS) and not module.startswith(_ADAPTERS)
    ]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        faults.append("an import cycle: " + " <- ".join(error.args[1]))
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
