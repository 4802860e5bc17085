"""Every kind of kernel compiles for NVIDIA's and AMD's current server GPUs."""

import json
import re

import pytest

import restride as rs
from restride import Layout
from restride.dtypes import DTYPES

TYPES = [name for name, dtype in DTYPES.items() if dtype.bits >= 8]


def reorder(shape, source=None, target=None, src="f32", dst=None, **options):
    return rs.ReorderProblem(Layout(shape, source, dtype=src), Layout(shape, target, dtype=dst or src), **options)


def row_problems():
    for shape, axis, dtype in [
        ((64, 1000), 1, "f32"),
        ((4, 50_000), 1, "bf16"),
        ((21, 999), 0, "f64"),
        ((5000, 64), 0, "f16"),
    ]:
        layout = Layout(shape, dtype=dtype)
        for log in (False, True):
            yield rs.SoftmaxProblem(layout, layout, axis, log=log, masked="zero" if log else "nan")
            yield rs.SoftmaxBackwardProblem(layout, layout, layout, axis, log=log, accumulate=log)
    blocked = Layout((2, 21, 9, 9), "nChw8c", dtype="u8")
    yield rs.SoftmaxProblem(blocked, blocked, (1, 3), dst_scale=(), accumulate=True)
    scores = Layout((2, 9, 70), dtype="f8_e4m3")
    for mask in (Layout(70, dtype="bool"), Layout((9, 70), dtype="bf16")):
        yield rs.SoftmaxProblem(scores, scores, 2, mask=mask, causal="bottom_right")
        yield rs.SoftmaxBackwardProblem(scores, scores, scores, 2, mask=mask, causal="top_left")
    yield rs.SoftmaxProblem(Layout(1), Layout(1), 0)


SCALED = {"src_scale": (64, 1), "src_zero_point": (), "dst_scale": (64, 3), "dst_zero_point": (1, 96)}
PROBLEMS = [
    *(reorder((100, 70), "ab", "ba", dtype) for dtype in ("u8", "f16", "f32", "f64", "c128")),
    reorder((2, 17, 9, 9), "nchw", "nChw16c"),
    reorder((99, 99), "strides(-300,2)", "ab"),
    reorder((50, 50, 50), "ABC3a3b3c", "ABC2a2b2c"),
    reorder((70_000, 70_000), "ab", "ba", "u8"),
    reorder(()),
    rs.PaddingProblem(Layout((5, 17), "AB4a8b", dtype="c128")),
    *(reorder((999,), src="f32", dst=dtype) for dtype in TYPES),
    *(reorder((999,), src=dtype, dst="c64" if dtype[0] == "c" else "bf16") for dtype in TYPES),
    *(
        reorder((999,), src=src, dst=dst)
        for src, dst in [("u64", "s8"), ("s8", "u32"), ("s64", "bool"), ("f64", "u64")]
    ),
    reorder((999,), dst="f8_e5m2", saturate=False),
    *(reorder((999,), dst="s8", rounding=rounding) for rounding in ("away", "trunc")),
    *(
        reorder((64, 96), "ba", "ab", "u8", dst, group_shape=(1, 32), accumulate=True, **SCALED)
        for dst in ("s8", "s32")
    ),
    reorder((64, 96), dst="c128", dst_scale=(), accumulate=True),
    *row_problems(),
]


@pytest.fixture
def compiled(python, tmp_path):
    def assembly(problems, target):
        code = f"""
import json
from restride.problem import parse_key
from support.offline import compiled
print(json.dumps([compiled(parse_key(key), {target!r}) for key in {[problem.key for problem in problems]!r}]))
"""
        return json.loads(python(code, timeout=900, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)))

    return assembly


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_every_kind_compiles(compiled, target):
    results = compiled(PROBLEMS, target)
    assert list(map(bool, results)) == [True] * len(PROBLEMS)
    for problem, kernels in zip(PROBLEMS, results, strict=True):
        if isinstance(problem, rs.ReorderProblem) and target == "sm_90":  # the same bits as on a CPU
            assert not re.findall(r"fma\.|\.ftz|div\.(?:full|approx)", "".join(kernels)), problem


def test_both_sides_of_large_problems_move_16_bytes_at_a_time(compiled):
    scores = Layout((12, 512, 512), dtype="bf16")
    problems = [
        reorder((4096, 4096), "ab", "ba"),
        reorder((4096, 4096), "ab", "ba", "u8"),
        reorder((32, 64, 56, 56), "nchw", "nChw16c", "f16"),
        reorder((8, 512, 12, 64), "abcd", "acbd"),
        rs.SoftmaxProblem(scores, scores, 2),
    ]
    for problem, (ptx,) in zip(problems, compiled(problems, "sm_90"), strict=True):
        assert set(re.findall(r"(?:ld|st)\.global\S*", ptx)) == {"ld.global.v4.b32", "st.global.v4.b32"}, problem
