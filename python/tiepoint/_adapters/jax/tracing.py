"""Follows a function's jaxpr with the moves of _names/traced.py."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from tiepoint._core.assembly import Kind
from tiepoint._names.traced import NotAMoveError, Traced

# Stands for any value that is not made of the model's tensors.
_CONSTANT = np.zeros(())
# The shape of the result says all that these do.
_RESHAPES = {"broadcast_in_dim", "copy", "reshape", "reshard", "sharding_constraint", "squeeze"}


def trace(function: Callable[[Any], Any], kinds: Mapping[str, Kind]) -> Any:
    """As Framework.trace."""

    def of_list(*given: Any) -> Any:
        return function(dict(zip(kinds, given, strict=True)))

    described = [jax.ShapeDtypeStruct(shape, np.dtype(dtype)) for dtype, shape in kinds.values()]
    program, result = jax.make_jaxpr(of_list, return_shape=True)(*described)
    given = [Traced.of(name, shape) for name, (_, shape) in kinds.items()]
    return jax.tree.unflatten(jax.tree.structure(result), _follow(program.jaxpr, given))


def _follow(program: Any, given: list[Any]) -> list[Any]:
    values = dict(zip(program.invars, given, strict=True))

    def read(atoms: list[Any]) -> list[Any]:
        return [_CONSTANT if isinstance(a, Literal) else values.get(a, _CONSTANT) for a in atoms]

    for equation in program.eqns:
        inputs = read(equation.invars)
        if equation.primitive.name == "jit":
            made = _follow(equation.params["jaxpr"].jaxpr, inputs)
        elif any(isinstance(one, Traced) for one in inputs):
            made = _moved(equation, inputs)
        else:
            continue
        values.update(zip(equation.outvars, made, strict=True))
    return read(program.outvars)


def _moved(equation: Any, inputs: list[Any]) -> list[Traced]:
    name, options = equation.primitive.name, equation.params
    first = next(one for one in inputs if isinstance(one, Traced))
    result: Any = equation.outvars[0].aval if equation.outvars else None
    match name if result is not None and all(isinstance(one, Traced) for one in inputs) else None:
        case "transpose":
            return [first.permute(options["permutation"])]
        case "concatenate":
            return [Traced.cat(inputs, options["dimension"])]
        case "stack":
            return [Traced.stack(inputs, options["axis"])]
        case "split":
            return first.split(list(map(int, options["sizes"])), options["axis"])
        case "unstack":
            return first.unbind(options["axis"])
        case "rev":
            return [first.flip(options["dimensions"])]
        case "slice":
            steps = options["strides"] or [1] * len(first.shape)
            bounds = zip(options["start_indices"], options["limit_indices"], steps, strict=True)
            for dim, bound in enumerate(bounds):
                first = first.slice(dim, *map(int, bound))
            return [first]
        case "convert_element_type":
            if result.dtype == equation.invars[0].aval.dtype:
                return [first]
            name = f"a cast to {result.dtype}"
        case other if other in _RESHAPES and math.prod(result.shape) == math.prod(first.shape):
            if name == "reshape" and options["dimensions"] is not None:
                first = first.permute(options["dimensions"])
            return [first.reshape(result.shape)]
    raise NotAMoveError(name, first)
