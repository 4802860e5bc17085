"""The one way through the middle: one cache, numbers that are only arguments, and the code that a plan shows."""

import dataclasses
import itertools
import random
import types
import weakref

import numpy as np
import pytest
import torch

import restride as rs
from restride import Layout
from restride.cpu.tables import offset_table
from restride.ir.signature import Signature
from restride.nests.loops import Loop
from restride.runtime.cache import forget_plans, plans
from restride.runtime.calls import call
from restride.runtime.prepared import Prepared

from support.engine import check_reorder
from support.layouts import WIDTHS, random_layout
from support.marks import slow_but

X = np.arange(1, 13, dtype=np.float32).reshape(3, 4)
PLAN = rs.ReorderProblem(Layout((3, 4)), Layout((3, 4)), src_scale=())


@pytest.mark.parametrize(
    "operation",
    [
        lambda x, k: rs.ascontiguous(x.T),
        lambda x, k: rs.softmax(x, alpha=k / 3),
        lambda x, k: rs.softmax(x, (0, 1), out=x * 1, beta=k, masked="zero"),
        lambda x, k: rs.log_softmax_backward(x, x * k),
        lambda x, k: rs.softmax(rs.Tensor(x), dtype="u8", dst_scale=np.float32(k)),
        lambda x, k: rs.reorder(x, "aB8b", dtype="s8", dst_scale=x[:, :1] * k, dst_zero_point=k, fill=k),
        lambda x, k: rs.reorder(x, Layout((3, 4), "ba"), out=x.reshape(4, 3) * 1),
        lambda x, k: rs.fill_padding(rs.Tensor(x * 1, Layout((3, 3), "aB4b")), k),
        lambda x, k: rs.Tensor(x)[k % 2 :][:2].unpack(),
    ],
)
@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_repeated_call_plans_nothing_whatever_its_memory_and_numbers(operation, kind):
    operation(kind(X), 2), operation(kind(X), 3)
    misses = plans.misses
    for k in range(4, 9):
        operation(kind(X), k)
    assert plans.misses == misses


def test_a_plan_outlives_the_cache(monkeypatch):
    plan = rs.plan(PLAN)
    forget_plans()
    monkeypatch.delattr("restride.cpu.executable.schedule")
    assert np.array_equal(plan(X, X.copy(), src_scale=2), 2 * X)


def test_plans_of_one_problem_share_their_place_in_the_cache():
    rs.plan(PLAN)(X, X.copy(), src_scale=2)
    misses, plan = plans.misses, rs.plan(PLAN)
    plan(X, X.copy(), src_scale=3)
    plan = weakref.ref(plan)
    assert (plans.misses, plan()) == (misses, None)


def test_a_numpy_scalar_gives_a_writable_result():
    assert rs.ascontiguous(np.float32(3)).flags.writeable


@pytest.mark.parametrize("kind", [int, np.int64])
def test_a_large_integer_scale_is_rounded_once(kind):
    scaled = [rs.reorder(X[0, :1], src_scale=kind(scale)).data.item() for scale in (2**53 + 2**29 + 1, -(2**63))]
    assert scaled == [2**53 + 2**30, -(2**63)]


def test_options_that_only_compare_equal_do_not_share_a_call():
    rs.softmax(X, 1), rs.softmax(X, (0, 1)), rs.reorder(X, src_scale=1, group_shape=(1, 2))
    for bad in (
        lambda: rs.softmax(X, 1.0),
        lambda: rs.softmax(X, (0, 1.0)),
        lambda: rs.reorder(X, group_shape=(1, 2.0)),
    ):
        with pytest.raises(rs.LayoutError, match="whole numbers"):
            bad()
    assert [np.signbit(rs.reorder(X, src_scale=zero).data).all() for zero in (0.0, -0.0)] == [False, True]
    tensors = [rs.empty(Layout((2, 32, 1, 1), tag)) for tag in ("nchw", "nChw16c")]
    assert [rs.softmax(each, 1).data.shape for each in tensors] == [(2, 32, 1, 1), (2, 2, 1, 1, 16)]
    assert [rs.reorder(tensors[0], each.layout).data.ndim for each in tensors] == [4, 5]


@pytest.mark.parametrize("working", [np.float32, np.float64])
@pytest.mark.parametrize("at", [0, 15, 16, 36])
@pytest.mark.parametrize(
    ("name", "wrong"),
    [("dst_scale", each) for each in (0, -0.0, np.inf, np.nan)]
    + [("dst_zero_point", each) for each in (0.5, 128, -129, np.nan)]
    + [("src_zero_point", -np.inf)],
)
def test_each_value_of_an_array_is_checked_at_each_call(name, wrong, at, working):
    x, out, values = np.ones(37, "i4" if working is np.float64 else "i1"), np.zeros(37, "i1"), np.ones(37, working)
    rs.reorder(x, out=out, **{name: values})
    out[:], values[at] = 9, wrong
    with pytest.raises(rs.LayoutError, match=rf"^{name} (holds|is) {working(wrong)}"):
        rs.reorder(x, out=out, **{name: values})
    assert (out == 9).all()


def test_a_zero_point_just_past_a_wide_type_is_refused():
    with pytest.raises(rs.LayoutError, match="which s64 cannot"):
        rs.reorder(np.ones(2), dtype="s64", dst_zero_point=np.array([0, 2.0**63]))


def test_scales_that_lie_in_the_output_are_read_first():
    x = X.copy()
    assert np.array_equal(rs.reorder(X.T.copy().T, out=x, src_scale=x[:1]), X * X[:1])


def test_a_verb_over_another_view_is_a_prepare_and_a_call():
    """The recipe of docs/architecture.md, on a flip."""

    def prepare(given, axis):
        ((src, kind, _),) = given.inputs
        view, dst = src[(slice(None),) * axis + (slice(None, None, -1),)], Layout(src.shape)
        shift = (view.offset - src.offset) * src.dtype.itemsize
        allocator = kind.allocator(dst.shape, dst.strides, dst.dtype)
        return Prepared(rs.ReorderProblem(view, dst), given, allocator, shifts=(shift,))

    for x, axis in itertools.product([X[1:, 1:], X.T[::-1]], (0, 1)):
        assert np.array_equal(call(prepare, (axis,), (x,)), np.flip(x, axis))


def test_a_signature_may_have_several_outputs():
    """With a back end that only records what it is given."""
    layout, runs = Layout.of(X), []
    signature = Signature({"a": layout, "b": layout}, {"x": layout}, {})
    problem = types.SimpleNamespace(signature=signature, working=layout.dtype)
    passes = [types.SimpleNamespace(may_alias=True)]
    back_end = types.SimpleNamespace(nbytes=0, passes=passes, run=lambda _, buffers: runs.append(buffers))

    def prepare(given):
        return Prepared(problem, given, planned=back_end)

    a, b = torch.tensor(X), torch.tensor(X)
    call(prepare, (), (a,), (a, b))
    assert ([each[0] for each in runs[0]], a._version, b._version) == ([t.data_ptr() for t in (a, b, a)], 1, 1)
    with pytest.raises(rs.LayoutError, match="outputs a and b share memory"):
        call(prepare, (), (b,), (a, a))


@pytest.mark.parametrize("seed", range(40))
def test_emitted_tables_are_those_that_plain_loops_give(seed):
    rng = random.Random(seed)

    def drawn():
        size, strides = rng.randint(1, 5), (rng.randint(-99, 99), rng.randint(-99, 99))
        table = tuple((0, *rng.sample(range(-99, 99), size - 1)) for _ in strides)
        return rng.choice([Loop(size, strides), Loop(size, strides, rng.randint(1, 3)), Loop(size, strides, 0, table)])

    def offsets(nest, k):
        def at(loop, step):
            return loop.table[k][step] if loop.table else (min(step, loop.size - 1) if k else step) * loop.strides[k]

        return [sum(each) for each in itertools.product(*[[at(o, n) for n in range(o.steps)] for o in nest[::-1]])]

    along, repeats = (tuple(drawn() for _ in range(rng.randint(0, 3))) for _ in "ab")
    steps = len(offsets(along, 0))
    side = rng.randint(1, steps)
    widths = rng.choice([1, side]), rng.choice([1, side])
    want = [
        bases[k] + offset
        for bases in zip(offsets(repeats, 0), offsets(repeats, 1), strict=True)
        for start in [*range(0, steps - side, side), steps - side]
        for k, width in enumerate(widths)
        for offset in offsets(along, k)[start : start + width]
    ]
    assert np.frombuffer(offset_table(along, repeats, side, widths), np.int64).tolist() == want


@pytest.mark.parametrize("dtype", slow_but(WIDTHS[1:], "f32"))
def test_shapes_that_share_a_class_each_get_the_right_bytes(dtype):
    rng = random.Random(dtype)
    for seed, _ in itertools.product(range(6), range(5)):
        shape = [rng.randint(*rng.choice([(9, 15), (17, 31), (33, 50)])) for _ in range(3)]
        alike = random.Random(seed)
        src, dst = random_layout(alike, shape, dtype, source=True), random_layout(alike, shape, dtype)
        assert check_reorder(src, dst, rng).steps


def test_a_plan_shows_the_code_of_each_of_its_kernels():
    plan = rs.plan(PLAN)
    (ir,), (assembly,) = plan.source("ir"), plan.source("asm")
    (plain,) = rs.plan(dataclasses.replace(PLAN, src_scale=None)).source("ir")
    assert ("fmul" in ir, "mul" in assembly, "fmul" in plain) == (True, True, False)
    across = rs.plan(rs.SoftmaxProblem(Layout((9, 999)), Layout((9, 999), "ba"), 0)).source("ir")
    assert len(across) == len(set(across)) >= 3  # the pipeline, the staging and the arithmetic
    assert rs.plan(rs.PaddingProblem(Layout(3))).source("asm") == []
    with pytest.raises(rs.LayoutError, match="'ir' and 'asm', not 'ptx'"):
        plan.source("ptx")
