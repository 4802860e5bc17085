"""Lowering softmax, log-softmax and their gradients. Each row is a group."""

from __future__ import annotations

import functools
import math
import operator

from restride.dtypes import DTYPES
from restride.ir import expr
from restride.ir.expr import BOOL, Expr, cast, constant, scalar, select, sum_of
from restride.ir.passes import NO_MEMORY, Operand, Pass, Shape, one_group
from restride.layout import Layout
from restride.lowering.reorder import stored_as
from restride.problem import RowProblem, SoftmaxBackwardProblem, SoftmaxProblem
from restride.problem.masks import Causal


def lower_softmax(problem: SoftmaxProblem) -> list[Pass]:
    working = problem.working_type
    operands = _operands(problem)
    alpha = scalar("alpha", working)
    logit = cast(operands["src"].load("src"), working) * scalar("scale", working)
    if problem.mask is not None and problem.mask.dtype is not BOOL:
        logit += cast(operands["mask"].load("mask"), working)
    logit = _unless_masked(operands, logit, -math.inf)
    maximum = expr.maximum_of(logit)
    total = sum_of(expr.exp(logit - maximum, is_nonpositive=True))
    if problem.masked == "zero":
        total = select(total.equals(0), 1, total)

    def result(logit: Expr) -> Expr:
        if problem.log:
            return (logit - maximum - select(total > 0, expr.log(total), math.nan)) * alpha
        return expr.exp(logit - maximum, is_nonpositive=True) * expr.approximate_divide(alpha, total)

    return [_over_rows(problem, operands, result(logit), result(constant(-math.inf, working)))]


def lower_softmax_backward(problem: SoftmaxBackwardProblem) -> list[Pass]:
    working = problem.working_type
    operands = _operands(problem)
    y = cast(operands["y"].load("y"), working)
    dy = cast(operands["dy"].load("dy"), working)
    if problem.log:  # A masked result still falls as any logit rises, so its gradient counts, and must be read.
        dx = dy - expr.exp(y) * sum_of(dy)
        masked_value = None
    else:
        dx = y * (dy - sum_of(_unless_masked(operands, y * dy, 0)))
        masked_value = constant(0, working)
    dx *= scalar("alpha", working) * scalar("scale", working)
    return [_over_rows(problem, operands, _unless_masked(operands, dx, 0), masked_value)]


def _operands(problem: RowProblem) -> dict[str, Operand]:
    signature = problem.signature
    operands = {name: signature.operand(name) for name in signature.arrays}
    (output,) = signature.outputs
    if problem.accumulate:
        operands["old"] = operands[output]
    if problem.causal:
        operands["diagonal"] = _diagonal(operands[output].layout.shape, problem.causal)
    return operands


def _diagonal(shape: Shape, causal: Causal) -> Operand:
    """Return an operand with no memory, whose offset is how far an element lies to the right of the diagonal.

    For 2 queries and 3 keys, with the diagonal at the top left and at the bottom right, the offsets are

         0  1  2        -1  0  1
        -1  0  1        -2 -1  0
    """
    *others, queries, keys = shape
    layout = Layout._strided(shape, DTYPES["bool"], [*[0] * len(others), -1, 1])
    return Operand.of(NO_MEMORY, layout)._replace(start=queries - keys if causal == "bottom_right" else 0)


def _unless_masked(operands: dict[str, Operand], value: Expr, otherwise: float) -> Expr:
    conditions = []
    if "mask" in operands and operands["mask"].layout.dtype is BOOL:
        conditions.append(operands["mask"].load("mask"))
    if "diagonal" in operands:
        conditions.append(expr.on_or_below_diagonal("diagonal"))
    return select(functools.reduce(operator.and_, conditions), value, otherwise) if conditions else value


def _over_rows(problem: RowProblem, operands: dict[str, Operand], value: Expr, masked_value: Expr | None) -> Pass:
    ((output, layout),) = problem.signature.outputs.items()
    terms = {name: scalar(name, problem.working_type) for name in problem.required_numbers}
    if problem.accumulate:
        terms["old"] = operands["old"].load("old")
    if problem.accumulate or not problem.causal:
        masked_value = None
    if masked_value is not None:
        masked_value = stored_as(masked_value, problem.working_type, terms)
    return Pass(
        layout.shape,
        operands,
        {output: stored_as(value, layout.dtype, terms, may_flush=True)},
        group_shape=tuple([size if dim in problem.axis else 1 for dim, size in enumerate(one_group(layout.shape))]),
        fills={output: 0},
        may_alias=True,
        masked_value=masked_value,
    )
