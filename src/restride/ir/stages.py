"""Staging: which values of a body are computed in each sweep over a group, and which are carried to the next.

A value is computed in the first stage in which it can be, and is carried from there to its last use. So a softmax,
`exp(x - m) / s`, where `m` is the maximum of `x` and `s` the sum of the exponentials, has three stages:

    stage    holds for each group    reduces    keeps for each element    stores
    0                                m          x
    1        m                       s          exp(x - m)
    2        s                                                            the quotient

>>> from restride.ir.expr import F32, load, maximum_of
>>> x = load("src", F32)
>>> for stage in stages_of(Body.of((("dst", x / maximum_of(x)),)), reloads=False):
...     print(len(stage.reductions), len(stage.kept), list(stage.element_stores))
1 1 []
0 0 ['dst']
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import NamedTuple

from restride.ir.bodies import Body
from restride.ir.expr import Expr, Scope, walk

_CHEAP = ("load", "diagonal", "cast", "multiply", "subtract", "and", "abs")


class Stage(NamedTuple):
    held: tuple[Expr, ...]  # the group values that are known by now, and that this stage or a later one uses
    reductions: tuple[Expr, ...]
    kept: tuple[Expr, ...]  # the element values that are left for the next stage
    inputs: tuple[str, ...]  # the operands whose elements this stage loads
    element_stores: dict[str, Expr]
    group_stores: dict[str, Expr]  # These are written before the stage's sweep.


@functools.cache
def stages_of(body: Body, reloads: bool) -> list[Stage]:
    """Divide a body into stages.

    With `reloads`, an element value is computed again at each use, unless it is costly and a reduction needs it anyway.
    """
    count = max(node.stage for node in body.nodes) + 1
    recomputed = _recomputed(body) if reloads else set()
    uses: dict[Expr, set[int]] = defaultdict(set)  # the stages whose sweeps need each value at hand
    inputs: list[dict[str, None]] = [{} for _ in range(count)]
    for _, value in body.element_stores:
        uses[value].add(value.stage)
    if body.masked_value is not None and body.element_stores:
        uses[body.masked_value].add(body.element_stores[0][1].stage)
    for node in reversed(body.nodes):
        if node.scope is Scope.GROUP:  # It is computed between two sweeps, from what the earlier one has.
            stages = {node.stage - 1}
        elif node in recomputed:
            stages = uses[node]
        else:
            stages = {node.stage}
        for operand in node.operands:
            uses[operand] |= stages
        if node.scope is Scope.ELEMENT and node.op in ("load", "diagonal"):
            for stage in stages:
                inputs[stage][node.attribute] = None

    def live(scope: Scope, known_by: int, needed_in: int) -> tuple[Expr, ...]:
        candidates = [node for node in body.nodes if node.scope is scope and node not in recomputed]
        return tuple([node for node in candidates if node.stage <= known_by and needed_in <= max(uses[node] | {-1})])

    return [
        Stage(
            held=live(Scope.GROUP, stage, stage),
            reductions=tuple([node for node in body.reductions if node.stage == stage + 1]),
            kept=live(Scope.ELEMENT, stage, stage + 1),
            inputs=tuple(reversed(inputs[stage])),
            element_stores={name: value for name, value in body.element_stores if value.stage == stage},
            group_stores={name: value for name, value in body.group_stores if value.stage == stage},
        )
        for stage in range(count)
    ]


def _recomputed(body: Body) -> set[Expr]:
    reduced = set(walk(body.reductions))
    cheap: set[Expr] = set()
    for node in body.nodes:
        if node.scope is not Scope.ELEMENT or (node.op in _CHEAP and cheap.issuperset(node.operands)):
            cheap.add(node)
    return {node for node in body.nodes if node.scope is Scope.ELEMENT and (node in cheap or node not in reduced)}
