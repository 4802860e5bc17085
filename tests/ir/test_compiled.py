"""Passes compiled for the CPU, against the reference's evaluator. `tests/gpu/test_passes.py` has the GPU's."""

import pytest

from restride.cpu.plan.choices import Choices

from support.passes import check_random_long_rows, check_random_pass
from support.targets import on_every_cpu
from support.unusual_passes import UNUSUAL_PASSES, check_standardising


@on_every_cpu
def test_random_passes(cpu):
    for seed in range(30):
        check_random_pass(seed, cpu)


def test_random_passes_over_long_rows():
    for seed in range(3):
        check_random_long_rows(seed)


@pytest.mark.parametrize(
    ("shape", "tag", "across", "direction"),
    [
        ((1, 1_000_003), "ab", None, "along rows"),
        ((2, 1_000_000), "ba", True, "across rows"),
        pytest.param((9, 1_000_003), "ba", True, "across rows", marks=pytest.mark.slow),
        pytest.param((7, 1_000_003), "ba", None, "along rows", marks=pytest.mark.slow),
    ],
)
def test_dependent_reductions_over_a_million_elements(shape, tag, across, direction):
    schedule = check_standardising(shape, tag, None, Choices(across=across))
    assert len(schedule.phases) >= 5
    assert direction in schedule.strategies


@pytest.mark.parametrize("check", UNUSUAL_PASSES)
def test_unusual_passes(check):
    check(None)
