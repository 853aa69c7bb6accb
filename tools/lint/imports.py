"""Fails if the Python package has an import cycle, if its core imports an adapter, if it imports
`unittest`, or if an integration uses a private member of Checkpointer or Reader."""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_SOURCES = Path(__file__).resolve().parents[2] / "python"
# The public modules for one library each, and the folder that they draw on.
_ADAPTERS = tuple(
    f"tiepoint.{name}"
    for name in (
        "_adapters",
        "accelerate",
        "dcp",
        "lightning",
        "megatron",
        "torchtitan",
        "transformers",
        "vllm",
    )
)
_INTEGRATIONS = (
    *_ADAPTERS[1:],
    *(
        f"tiepoint._adapters.{name}"
        for name in (
            "accelerate.open_run",
            "lightning",
            "megatron",
            "torchtitan",
            "trainer",
            "vllm",
        )
    ),
)
# The modules of Checkpointer, Reader and their base classes.
_HANDLES = ("tiepoint._checkpointer", "tiepoint._member", "tiepoint._reader", "tiepoint._run")


def _private_members(path: Path, *, of_self: bool) -> set[str]:
    """Those that the file uses on `self`, or on other objects."""
    return {
        node.attr
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and re.fullmatch("_[a-z].*", node.attr)
        and (ast.unparse(node.value) == "self") == of_self
    }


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
    private = set().union(*(_private_members(files[name], of_self=True) for name in _HANDLES))
    for module, path in files.items():
        if any(names[-1].partition(".")[0] == "unittest" for names in _imported(path)):
            faults.append(f"{module} imports unittest")
        if module.startswith(_INTEGRATIONS):
            used = sorted(private & _private_members(path, of_self=False))
            faults += [f"{module} uses the private member {name}" for name in used]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        faults.append("an import cycle: " + " <- ".join(error.args[1]))
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
