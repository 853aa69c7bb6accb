"""How a model is stored so that its files hold what a function makes of its state_dict.

Each tensor in memory gets an assembly, which says where its elements lie among the function's
results. What the function drops is stored under unpublished names, so every assembly is whole.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any

from tiepoint._core import arguments as _arguments, dtypes as _dtypes, frameworks
from tiepoint._core.assembly import Assembly, Block, inverted
from tiepoint._core.model import Published
from tiepoint._errors import LayoutError, UsageError, listing
from tiepoint._names import coverage
from tiepoint._names.inventory import Inventory
from tiepoint._native import UNPUBLISHED_PREFIX

Function = Callable[[dict[str, Any]], Mapping[str, Any]]


def trace(function: Function, job: Inventory, library: str) -> dict[str, Assembly]:
    """The function's results that have elements, by name. It gets tensors of that library."""
    if not frameworks.is_installed(library):
        raise UsageError(f"a function in names= is traced with {library}; install that")
    try:
        made = frameworks.named(library).trace(function, job.kinds)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"the function in names= failed with {error!r}") from error
    if not isinstance(made, Mapping) or not made:
        raise UsageError(f"the function in names= must return a state_dict, not {made!r:.80}")
    for name, result in made.items():
        if _arguments.text(name, "a name from names=").startswith(UNPUBLISHED_PREFIX):
            raise UsageError(f"the function in names= gives {name!r}, a name that is reserved")
        if not isinstance(result, Assembly):
            raise UsageError(
                f"the function in names= gives a {type(result).__name__} for {name!r}, which is "
                "not made of the model's tensors; add it to the model, or attach it with files="
            )
    return {name: result for name, result in made.items() if result.blocks}


def publish(made: Mapping[str, Assembly], job: Inventory) -> Published:
    assemblies = inverted(made)
    in_files = set(assemblies)
    # An empty tensor has no element to say where it goes, and so keeps its name.
    names = [name for name, (_, shape) in job.kinds.items() if 0 not in shape]
    for name in names:
        assembly = assemblies.setdefault(name, Assembly(job.kinds[name][1], []))
        assembly.blocks += _dropped(name, assembly)
    ties: dict[str, list[list[str]]] = {}
    for tie in job.ties:
        ordered = sorted(tie, key=lambda name: name not in in_files)
        is_cut = any(name in in_files and not assemblies[name].is_renaming() for name in tie)
        stored = _ties_of_sources(ordered, assemblies, made) if is_cut else [ordered]
        ties |= dict.fromkeys(tie, stored)
    # Even one that changes nothing is given, so that C++ sees if the ranks' functions differ.
    for name in names:
        if job.kinds[name][0] == _dtypes.PACKED_PAIRS:
            assemblies[name] = _in_single_elements(name, assemblies[name])
    return Published({name: one.native() for name, one in assemblies.items()}, {}, ties, in_files)


def _dropped(name: str, assembly: Assembly) -> list[Block]:
    """Blocks for the elements that it lacks. Boxes of one size are stacked into one tensor."""
    if not assembly.blocks:
        return [Block.whole(UNPUBLISHED_PREFIX + name, assembly.shape)]
    if (gaps := coverage.gaps_in(assembly)) is None:
        raise UsageError(
            f"the function in names= repeats elements of {name!r} in "
            f"{listing(assembly.sources())}, but it may only move them; to write a tensor twice, "
            "give the model a second name for it"
        )
    offsets = collections.defaultdict(list)
    for gap in gaps:
        offsets[gap.size].append(gap.offset)
    blocks = []
    for size, of_size in offsets.items():
        source = f"{UNPUBLISHED_PREFIX}{name}/{'x'.join(map(str, size))}"
        axes = tuple(a._replace(source_axis=a.axis + 1) for a in Block.whole(source, size).axes)
        blocks += [
            Block(source, (len(of_size), *size), offset, (number, *(0 for _ in size)), axes)
            for number, offset in enumerate(of_size)
        ]
    return blocks


def _ties_of_sources(
    tie: list[str], assemblies: dict[str, Assembly], made: Mapping[str, Assembly]
) -> list[list[str]]:
    """Ties the stored parts of tensors that are cut. A dropped name is cut like the first."""
    if unknown := [name for name in tie if name not in assemblies]:
        raise LayoutError(f"a tie names {listing(unknown)}, which no rank gives")
    first = assemblies[tie[0]]
    for name in tie[1:]:
        if made.keys().isdisjoint(assemblies[name].sources()):
            prefix = f"{UNPUBLISHED_PREFIX}{name}/"
            blocks = [block._replace(source=prefix + block.source) for block in first.blocks]
            assemblies[name] = Assembly(first.shape, blocks)
    cuts = [_cuts_of(assemblies[name]) for name in tie]
    sources = [source for name in tie for source in assemblies[name].sources() if source in made]
    is_joined = any(len(made[source].sources()) > 1 for source in sources)
    if is_joined or any(cut.keys() != cuts[0].keys() for cut in cuts):
        raise UsageError(
            f"{listing(tie)} are one tensor, so the function in names= must cut them alike or "
            "drop all but one, and cannot join them with others"
        )
    return [[cut[blocks] for cut in cuts] for blocks in cuts[0]]


def _cuts_of(assembly: Assembly) -> dict[frozenset[Any], str]:
    """The name of each source, by where its elements come from."""
    by_source = collections.defaultdict(list)
    for block in assembly.blocks:
        by_source[block.source].append((*block[1:4], frozenset(block.axes)))
    return {frozenset(blocks): source for source, blocks in by_source.items()}


def _in_single_elements(name: str, assembly: Assembly) -> Assembly:
    if not assembly.is_renaming():
        raise UsageError(f"{name!r} has elements of four bits, so names= can only rename it")
    shape = _dtypes.in_single_elements(assembly.shape)
    return Assembly(shape, [Block.whole(assembly.blocks[0].source, shape)])
