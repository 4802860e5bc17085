"""Splitting changes no result, and refuses what it cannot merge. Nothing here is compiled."""

import random

import pytest

from restride import Layout
from restride.cpu.plan.choices import Choices
from restride.cpu.plan.planner import schedule
from restride.cpu.target import host, machine_for
from restride.ir import expr, splitting
from restride.ir.bodies import Body
from restride.ir.expr import F32, load, maximum_of, sum_of
from restride.ir.passes import Operand, Pass, Temporaries

from support.layouts import random_shape
from support.passes import check_passes, draw_pass, random_group_shape
from support.targets import EVALUATOR

X = load("src", F32)
WEIGHTED = sum_of(X * expr.position(F32))


@pytest.mark.parametrize(
    ("value", "rounds"),
    [
        (sum_of(X) / maximum_of(X), 1),
        (sum_of(expr.exp(X - maximum_of(X))), 1),
        (sum_of(expr.exp(X * 2 - maximum_of(X))), 2),
        (sum_of(expr.exp(X - expr.maximum_by_bits(X))), 2),
        (sum_of(expr.exp(X - maximum_of(X)) * X), 2),
        (sum_of(abs(X - sum_of(X))), 2),
        (maximum_of(X / sum_of(abs(X - sum_of(X)))), 3),
    ],
)
def test_only_the_sum_of_a_softmax_shares_a_round_with_what_it_depends_on(value, rounds):
    assert len(splitting.rounds_of(Body.of((), (("table", value),)))) == rounds


def test_a_body_that_uses_positions_is_not_split():
    body = Body.of((), (("table", WEIGHTED),))
    assert not splitting.can_split(body)
    with pytest.raises(ValueError, match="position"):
        splitting.rounds_of(body)


@pytest.mark.parametrize(("total", "phases"), [(sum_of(X), 3), (WEIGHTED, 1)])
def test_the_planner_keeps_a_row_whole_if_it_cannot_be_split(total, phases):
    layout = Layout((1, 1_000_000))
    operands = {"dst": Operand.of(0, layout), "src": Operand.of(1, layout)}
    whole = Pass(layout.shape, operands, {"dst": X / total}, layout.shape)
    assert len(schedule([whole], machine_for(host()), Choices()).phases) == phases


def split_passes(whole, rng):
    """Return passes with the effect of this pass, with its reductions split in random chunks where they can be."""
    temporaries = Temporaries()
    passes = []
    for part in splitting.fission(whole, temporaries):
        if not (part.body.reductions and splitting.can_split(part.body)):
            passes.append(part)
            continue
        chunk_shape = [
            rng.choice([chunk for chunk in range(1, group + 1) if group == size or group % chunk == 0])
            for size, group in zip(part.shape, part.group_shape, strict=True)
        ]
        passes += splitting.split(part, tuple(chunk_shape), temporaries)
    return passes


def test_split_passes_evaluate_to_what_the_whole_pass_does():
    for seed in range(100):
        rng = random.Random(seed)
        shape = random_shape(rng, 2000)
        whole, layouts, options = draw_pass(rng, shape, random_group_shape(rng, shape), has_plain_layouts=True)
        check_passes([whole], layouts, rng, None, EVALUATOR, in_their_place=split_passes(whole, rng), **options)
