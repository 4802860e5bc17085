"""Uniform values: the constants and run-time scalars of an expression, which are the same throughout a call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from restride.arithmetic.constants import scalar_offset
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.values import F64, I8, I32, Value, floating
from restride.ir.expr import S32, Expr


def uniform_leaves(f: Function, nodes: Iterable[Expr], constants: Pointer) -> dict[Expr, Callable[[int], Value]]:
    """Emit the loads of the scalars. For each uniform leaf, return a function that broadcasts it to so many lanes."""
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
