"""Softmax, log-softmax and their gradients, as formulas."""

from __future__ import annotations

import functools
import math
import operator

from restride.arithmetic.reductions import DIAGONAL, Formula
from restride.arithmetic.terms import Term, constant, element, exp, greatest, log, number, total, where
from restride.problem import RowProblem, SoftmaxProblem

_ALPHA, _SCALE = number("alpha"), number("scale")


def formula_of(problem: RowProblem) -> Formula:
    is_bool = problem.mask is not None and problem.mask.dtype.family == "bool"
    shown_by = ("mask",) * is_bool + (DIAGONAL,) * bool(problem.causal)
    if isinstance(problem, SoftmaxProblem):
        return _forward(problem.log, problem.mask is not None and not is_bool, shown_by, problem.masked == "zero")
    return _backward(problem.log, shown_by)


@functools.cache
def _forward(is_log: bool, adds_mask: bool, shown_by: tuple[str, ...], zero_if_masked: bool) -> Formula:
    scaled = element("src") * _SCALE
    logit = _unless_hidden(scaled + element("mask") if adds_mask else scaled, shown_by, -math.inf)
    top = greatest(logit)
    weight = total(exp(logit - top), shift=top)
    if zero_if_masked:
        weight = where(weight.equals(0), 1, weight)

    def result(logit: Term) -> Term:
        if is_log:
            return (logit - top - where(weight > 0, log(weight), math.nan)) * _ALPHA
        return exp(logit - top) * _ALPHA.roughly_over(weight)

    name = _named("softmax", is_log, shown_by) + " plus mask" * adds_mask + ", zero if masked" * zero_if_masked
    return Formula(name, {"dst": result(logit)}, result(constant(-math.inf)) if DIAGONAL in shown_by else None)


@functools.cache
def _backward(is_log: bool, shown_by: tuple[str, ...]) -> Formula:
    y, dy = element("y"), element("dy")
    if is_log:  # a hidden result still falls as any logit rises, so its gradient counts
        dx, hidden = dy - exp(y, may_be_positive=True) * total(dy), None
    else:
        dx, hidden = y * (dy - total(_unless_hidden(y * dy, shown_by, 0))), constant(0)
    outputs = {"dx": _unless_hidden(dx * (_ALPHA * _SCALE), shown_by, 0)}
    return Formula(_named("softmax_backward", is_log, shown_by), outputs, hidden if DIAGONAL in shown_by else None)


def _unless_hidden(term: Term, shown_by: tuple[str, ...], otherwise: float) -> Term:
    return where(functools.reduce(operator.and_, map(element, shown_by)), term, otherwise) if shown_by else term


def _named(verb: str, is_log: bool, shown_by: tuple[str, ...]) -> str:
    return "log_" * is_log + verb + "".join(f" under {name}" for name in shown_by)
