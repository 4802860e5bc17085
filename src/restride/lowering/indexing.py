"""Lowering `take` and `put`: a copy in which one side has an indirect dimension."""

from __future__ import annotations

from restride.ir.expr import cast
from restride.ir.passes import CALL_FILL, Index, Operand, Pass
from restride.problem import IndexedProblem, PutProblem, TakeProblem


def lower_take(problem: TakeProblem) -> list[Pass]:
    operands = {"dst": problem.signature.operand("dst"), "src": _indirect(problem, "src")}
    value = cast(operands["src"].load("src"), problem.dst.dtype)
    return [Pass(problem.dst.shape, operands, {"dst": value}, fills={"dst": CALL_FILL})]


def lower_put(problem: PutProblem) -> list[Pass]:
    operands = {"dst": _indirect(problem, "dst"), "src": problem.signature.operand("src")}
    value = cast(operands["src"].load("src"), problem.dst.dtype)
    return [Pass(problem.src.shape, operands, {"dst": value})]


def _indirect(problem: IndexedProblem, name: str) -> Operand:
    signature = problem.signature
    index = Index(signature.operand("indices"), problem.axis[0], problem.negative)
    return signature.operand(name)._replace(indirect=index)
