"""Drawn problems are exported, linked with `cc`, and compared with the reference between guard pages."""

import random

import pytest

import restride as rs

from support import exports
from support.exported import AARCH64, EXPORT_TARGETS, NATIVE, NULL_CONTEXT, CallContext, LinkedExport
from support.marks import needs, slow_but


def target_case(target, *, is_quick=False):
    marks = [needs(*target.tools), pytest.mark.skipif(not target.suits_this_cpu, reason="this CPU cannot run it")]
    return pytest.param(target, marks=marks if is_quick else [*marks, pytest.mark.slow], id=str(target))


def name_of(function):
    return function.__name__


BOTH_ARCHITECTURES = [target_case(NATIVE, is_quick=True), target_case(AARCH64)]


@pytest.mark.parametrize("target", BOTH_ARCHITECTURES)
@pytest.mark.parametrize("check", exports.STATIC_PROPERTIES, ids=name_of)
def test_every_kind_of_problem(check, target):
    for seed in [0] if target is NATIVE else [1, 2]:
        check(seed, target)


@pytest.mark.parametrize("target", BOTH_ARCHITECTURES)
@pytest.mark.parametrize("kind", slow_but(exports.DYNAMIC_KINDS, exports.dynamic_reorder), ids=name_of)
def test_every_kind_of_problem_with_a_dynamic_batch(kind, target):
    exports.check_drawn_dynamic_export(kind, EXPORT_TARGETS.index(target), target)


@pytest.mark.parametrize("target", [target_case(target) for target in EXPORT_TARGETS if target != AARCH64])
def test_every_x86_level(target):
    for check in exports.STATIC_PROPERTIES:
        check(3 + EXPORT_TARGETS.index(target), target)


@pytest.mark.parametrize("target", BOTH_ARCHITECTURES)
@pytest.mark.parametrize(
    "case",
    slow_but([("acb", False), ("acb", True), ("cba", True)], ("acb", False)),
    ids=["static", "chunks", "templates"],
)
def test_threads_come_only_from_the_context(case, target, tmp_path):
    format, dynamic = case

    def problem_at(extent):
        return rs.ReorderProblem(rs.Layout((extent, 70, 500), dtype="u16"), rs.Layout((extent, 70, 500), format))

    extent = 21 if dynamic else 16
    function = LinkedExport(problem_at(16), tmp_path, target, dynamic=dynamic)
    for context in (NULL_CONTEXT, CallContext(threads=3), CallContext(threads=2, has_scratch=True)):
        answer = exports.check_call(function, problem_at(extent), random.Random(0), context, extent)
        assert (answer.parallel_calls > 0) == (context.threads > 1)
