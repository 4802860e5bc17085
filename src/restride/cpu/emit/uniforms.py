"""The leaves of an expression that are the same for the whole of a call: constants and scalars."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from restride.arithmetic.constants import scalar_offset
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.values import F64, I8, I32, Value, floating
from restride.ir.expr import S32, Expr


def uniform_leaves(f: Function, nodes: Iterable[Expr], constants: Pointer) -> dict[Expr, Callable[[int], Value]]:
    """Load the scalars here, and return for each such leaf a function that gives it in a number of lanes."""
    leaves: dict[Expr, Callable[[int], Value]] = {}
    for node in nodes:
        if node.op == "constant":
            leaves[node] = functools.partial(_constant, f, node)
        elif node.op == "scalar":
            number = (constants.to(I8) + scalar_offset(node.attribute)).to(F64)[0]
            leaves[node] = number.to_float(node.dtype.bits).splat
    return leaves


def _constant(f: Function, node: Expr, lanes: int) -> Value:
    return f.constants([node.attribute] * lanes, I32 if node.dtype is S32 else floating(node.dtype.bits))
