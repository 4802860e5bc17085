"""From a problem to passes. This is the only code that tells the kinds of problem apart on the way to a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from restride import problem as problems
from restride.ir.passes import Pass
from restride.lowering.concatenate import lower_concatenate
from restride.lowering.indexing import lower_put, lower_take
from restride.lowering.quantize import lower_dequantize, lower_quantize
from restride.lowering.reorder import lower_padding, lower_reorder
from restride.lowering.softmax import lower_softmax, lower_softmax_backward

_LOWERINGS: dict[type, Callable[[Any], list[Pass]]] = {
    problems.ReorderProblem: lower_reorder,
    problems.PaddingProblem: lower_padding,
    problems.TakeProblem: lower_take,
    problems.PutProblem: lower_put,
    problems.ConcatenateProblem: lower_concatenate,
    problems.SoftmaxProblem: lower_softmax,
    problems.SoftmaxBackwardProblem: lower_softmax_backward,
    problems.QuantizeProblem: lower_quantize,
    problems.DequantizeProblem: lower_dequantize,
}


def lower(problem: problems.Problem) -> list[Pass]:
    """Return the passes that solve a problem, over the arrays of its signature."""
    lowering = next(_LOWERINGS[base] for base in type(problem).__mro__ if base in _LOWERINGS)
    return lowering(problem)
