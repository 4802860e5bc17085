"""Every strategy and way of storing against the reference, between guard pages, with all other bytes poisoned."""

import itertools
import random

import pytest

import restride as rs
from restride import Layout
from restride.cpu.plan.choices import Choices
from restride.cpu.plan.reorder.strategies import STRATEGIES

from support.engine import check_random_reorder, check_reorder, random_choices
from support.layouts import SWIZZLES, WIDTHS, strategy_example


def strategies_of(schedule):
    return {step.strategy for step in schedule.steps}


@pytest.mark.parametrize("batch", range(4))
def test_random_layout_pairs(batch):
    used = set().union(*(strategies_of(check_random_reorder(seed)) for seed in range(batch * 150, batch * 150 + 150)))
    assert {"run copy", "transpose", "gather", "fill"} <= used


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(8))
def test_many_random_layout_pairs(batch):
    used = set().union(*(strategies_of(check_random_reorder(1000 * (batch + 1) + seed)) for seed in range(1000)))
    assert used >= set(STRATEGIES)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_at_each_width(strategy):
    rng, taken = random.Random(strategy), set()
    for dtype, _ in itertools.product(WIDTHS, range(10)):
        src, dst = strategy_example(strategy, rng, dtype, dtype)
        if strategy in strategies_of(check_reorder(src, dst, rng, random_choices(rng, strategy))):
            taken.add(dtype)
    assert taken >= {"u8", "f16", "f32"}


@pytest.mark.parametrize("dtype", ["u4", "u8", "f32"])
@pytest.mark.parametrize("format", SWIZZLES)
def test_swizzles_both_ways_with_ragged_edges(format, dtype):
    rng = random.Random(format)
    for shape, plain in [((64, 128), "ab"), ((130, 70), "ba")]:
        sides = Layout(shape, plain, dtype=dtype), Layout(shape, format, dtype=dtype)
        for src, dst in (sides, sides[::-1]):
            assert check_reorder(src, dst, rng, Choices(generic=False)).steps


@pytest.mark.parametrize("dtype", ["u4", "u8", "f16"])
@pytest.mark.parametrize(
    ("channels", "source", "target"),
    [
        (3, "abc", "bac"),
        (3, "abc", "baC4c"),
        (3, "abC4c", "bac"),
        (3, "strides(111,-3,1)", "bac"),
        (2, "abC4c", "baC4c"),
    ],
)
def test_images_are_turned_a_pixel_at_a_time(channels, source, target, dtype):
    src, dst = (Layout((35, 37, channels), each, dtype=dtype) for each in (source, target))
    (step,) = check_reorder(src, dst, random.Random(0), Choices(generic=False)).steps
    assert step.kernel.tile.permutes


@pytest.mark.parametrize(("rows", "cols", "offset"), list(itertools.product([64, 67], [96, 99], [0, 1])))
def test_nibbles_move_as_bytes_only_where_every_piece_is_whole_bytes(rows, cols, offset):
    src, dst = (Layout((rows, cols), tag, dtype="s4", offset=offset) for tag in ("ab", "ba"))
    (step,) = check_reorder(src, dst, random.Random(0), Choices(generic=False)).steps
    assert [access.paired for access in step.kernel.accesses] == [not (size % 2 or offset) for size in (rows, cols)]


@pytest.mark.parametrize("dtype", ["u8", "f32", "c128"])
def test_long_unaligned_runs_are_streamed_in_bulk(dtype):
    src, dst = Layout((5, 7, 601), dtype=dtype), Layout((5, 7, 601), "bac", dtype=dtype)
    (step,) = check_reorder(src, dst, random.Random(0), Choices(streams=True), placement="misaligned").steps
    assert step.kernel.bulk


@pytest.mark.parametrize("placement", ["start", "misaligned"])
@pytest.mark.parametrize(("shape", "tag"), [((64, 128), "ba"), ((64, 128), "ab"), ((2, 32, 64), "aBc16b")])
def test_streaming_needs_alignment_and_falls_back_without_it(shape, tag, placement):
    src, dst = Layout(shape), Layout(shape, tag)
    assert check_reorder(
        src, dst, random.Random(0), Choices(streams=True, generic=False), placement=placement
    ).needs_alignment


@pytest.mark.parametrize(
    ("shape", "source", "target"),
    [
        ((2, 100, 7), "aBc24b", "aBc16b"),
        ((50, 50, 50), "ABC3a3b3c", "ABC2a2b2c"),
        ((7,) * 6, "ABCDEF2a2b2c2d2e2f", "FEDCBA3f3e3d3c3b3a"),
        ((3,) * 9, "abx", "ABCDEFGHI2a2b2c2d2e2f2g2h2i"),
        ((100_000,), "A100a", "strides(2)"),
        ((3, 70_000), "Ba101b", "Ba100b"),
    ],
)
@pytest.mark.parametrize("staged", [None, True])
def test_blocks_that_do_not_nest_and_many_padded_dims(shape, source, target, staged):
    schedule = check_reorder(Layout(shape, source), Layout(shape, target), random.Random(0), Choices(staged=staged))
    assert len(schedule.steps) < 500


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_any_number_of_threads_gives_the_same_bytes(threads, set_threads):
    set_threads(threads)
    for shape, tag in [((700, 501), "ba"), ((5, 35, 40, 41), "nChw16c")]:
        assert check_reorder(Layout(shape), Layout(shape, tag), random.Random(threads)).threads >= 7


@pytest.mark.parametrize("rank", [12, 20])
def test_high_ranks(rank):
    assert check_reorder(Layout((2,) * rank).transpose(), Layout((2,) * rank), random.Random(0)).steps


def test_loops_merge_only_when_exactly_contiguous():
    assert check_reorder(Layout((2, 3), strides=(7, 2)), Layout((2, 3)), random.Random(0)).steps
    assert "1024:(1,1)" in str(
        rs.plan(rs.ReorderProblem(Layout((2, 32, 4, 4), "nChw16c"), Layout((2, 32, 4, 4), "nChw16c")))
    )
