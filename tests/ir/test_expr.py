"""Hash-consing, and the type rules of expressions."""

import math
import random

import pytest

from restride import Layout
from restride.cpu import compiler
from restride.cpu.plan.choices import Choices
from restride.cpu.plan.planner import schedule
from restride.cpu.target import host, machine_for
from restride.dtypes import DTYPES
from restride.ir import expr
from restride.ir.expr import F32, F64, S32, Scope, cast, constant, load, select, sum_of, walk
from restride.ir.passes import Operand, Pass

from support.passes import draw_pass

X = load("src", F32)
WHOLE = load("src", S32)


def best_scale(candidates):
    """Return the scale with the least squared error, where each candidate is derived from the best one so far."""

    def error(scale):
        residual = X - expr.round_to_even(X / scale) * scale
        return sum_of(residual * residual)

    best = expr.maximum_by_bits(abs(X)) / 7
    for k in range(candidates):
        candidate = best * (1 - 0.01 * k)
        best = select(error(candidate) < error(best), candidate, best)
    return best


def test_nested_candidates_make_a_graph_of_linear_size():
    sizes = [len(walk([best_scale(count)])) for count in (10, 20, 40)]
    assert sizes[0] < 200
    assert sizes[2] - sizes[1] == 2 * (sizes[1] - sizes[0])
    assert len(repr(best_scale(40))) < 60


def test_substitution_visits_each_node_once():
    other = load("other", F32)
    renamed = expr.substitute(best_scale(40), {X: other})
    assert X not in walk([renamed])
    assert expr.substitute(renamed, {other: X}) is best_scale(40)


def test_equal_expressions_are_one_object():
    assert best_scale(3) is best_scale(3)
    assert constant(math.nan, F32) is constant(math.nan, F32)
    assert X + 1 is X + 1.0
    assert cast(X, DTYPES["f16"], rounding="trunc") is cast(X, DTYPES["f16"])  # Only integers have a rounding rule.


def test_expressions_that_differ_in_anything_have_different_digests():
    s8 = DTYPES["s8"]
    values = [X, load("other", F32), load("src", F64), load("src", F32, Scope.GROUP), X - 1, 1 - X, X + 0.0, X + -0.0]
    values += [WHOLE << 1, WHOLE << 2, WHOLE >> 1, cast(X, s8), cast(X, s8, rounding="trunc")]
    values += [cast(X, s8, zero_point=constant(1, F32)), expr.exp(X), expr.exp(X, is_nonpositive=True)]
    assert len({value.digest for value in values}) == len(values)


@pytest.mark.parametrize("group_shape", [None, (1, 64)])
def test_different_bodies_never_share_a_kernel(group_shape):
    """The passes have the same names, types and shapes, and differ only deep inside their expressions."""
    layout = Layout((8, 64))
    operands = {"dst": Operand.of(0, layout), "src": Operand.of(1, layout)}
    inner_values = [X + 0.0, X + -0.0, X + 1, X - 1, 1 - X, X * expr.scalar("alpha", F32), X * expr.scalar("beta", F32)]
    symbols = []
    for inner in inner_values:
        value = X / (abs(inner) + 2 if group_shape is None else sum_of(abs(inner)))
        planned = schedule([Pass(layout.shape, operands, {"dst": value}, group_shape)], machine_for(host()), Choices())
        symbols += {compiler.symbol_for(kernel, host()) for kernel in planned.kernels}
    assert len(set(symbols)) == len(symbols) == len(inner_values)


def test_the_text_of_a_body_is_the_same_in_another_process(python):
    """Stored kernels are named after it. The other process has its own hashes, and builds the bodies in reverse."""
    code = """
import random
from support.passes import draw_pass
print([draw_pass(random.Random(seed), (4, 6), (1, 6))[0].body for seed in range(10)[::-1]][::-1])
"""
    bodies = [draw_pass(random.Random(seed), (4, 6), (1, 6))[0].body for seed in range(10)]
    assert python(code, PYTHONHASHSEED="12345") == repr(bodies)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: X + WHOLE, TypeError, "two values of one type"),
        (lambda: load("src", DTYPES["f16"]) + load("src", DTYPES["f16"]), TypeError, "Add a cast"),
        (lambda: WHOLE / 2, TypeError, "takes floats"),
        (lambda: sum_of(WHOLE), TypeError, "f32 or an f64"),
        (lambda: bool(X > 0), TypeError, "select"),
        (lambda: WHOLE << 32, ValueError, "0 to 31"),
        (lambda: WHOLE >> -1, ValueError, "0 to 31"),
        (lambda: WHOLE * 0.5, ValueError, "whole number"),
        (lambda: WHOLE + 2**32, ValueError, "whole number"),
        (lambda: X * 1e39, ValueError, "too large"),
        (lambda: expr.scalar("alpha", S32), TypeError, "f32 or an f64"),
        (lambda: expr.position(S32), TypeError, "f32 or an f64"),
    ],
)
def test_what_no_back_end_computes_is_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()
