"""Look for problems that are far slower than a copy. `make cliffs` runs this.

It draws problems of every kind, type and layout, times each plan against a copy of as many bytes as it reads and
writes, and prints the worst of each kind with its key. `restride tune KEY` then times one of them with more care.
"""

import argparse
import collections
import math
import random
import statistics
import time

import numpy as np
from rich.progress import track

import restride as rs
from restride.dtypes import DTYPES
from restride.notation.catalogue import FORMATS
from restride.problem import ConcatenateProblem, DequantizeProblem, PutProblem, TakeProblem
from restride.runtime.backends import tuned
from restride.tuning.workload import Workload

CLIFF = 0.1  # of a copy's speed

_TYPES = list(DTYPES)
_COMMON_TYPES = ("f32", "f32", "bf16", "f16", "u8", "s8", "f8_e4m3", "u4")
_FLOATS = ("f32", "f32", "bf16", "f16", "f64")
_SHORT_EXTENTS = (2, 3, 4, 5, 7, 8, 9, 16, 17, 21, 32, 64, 85)
_SCHEMES = ("fp8", "int8", "int4", "int4,zero_point=1", "mxfp8", "mxfp4", "nvfp4", "gguf:Q8_0", "gguf:Q4_0")


def _dtype(rng):
    return rng.choice(_TYPES if rng.random() < 0.3 else _COMMON_TYPES)


def _shape(rng, *dtypes, rank=None):
    """Draw a shape of 1 to 8 MB in its widest type. Extents are short, powers of 2, multiples of 64, or anything."""
    elements = 2 ** rng.uniform(20, 23) * 8 / max(DTYPES[dtype].bits for dtype in dtypes)
    shape = []
    for left in range(rank or rng.randint(2, 5), 0, -1):
        extent = max(2, round((elements / math.prod(shape)) ** (1 if left == 1 else rng.uniform(0.6, 1.4) / left)))
        choices = [extent, 1 << extent.bit_length() - 1, max(extent // 64 * 64, min(extent, 64))]
        shape.append(rng.choice([*choices, rng.choice(_SHORT_EXTENTS)] if left > 1 else choices))
    rng.shuffle(shape)
    return shape


def _layout(rng, shape, dtype):
    """Draw a row-major, permuted, blocked, cropped or vendor's layout. The last may not fit, and then raises."""
    letters = rng.sample("abcde"[: len(shape)], len(shape))
    kind = rng.choice(["row-major", "row-major", "permuted", "permuted", "blocked", "cropped", "vendor"])
    if kind == "blocked":
        blocked = rng.sample(letters, rng.randint(1, 2))
        outer = "".join(letter.upper() if letter in blocked else letter for letter in letters)
        return rs.Layout(shape, outer + "".join(f"{rng.choice([4, 8, 16])}{each}" for each in blocked), dtype=dtype)
    if kind == "cropped":
        return rs.Layout([*shape[:-1], shape[-1] + rng.randint(1, 8)], dtype=dtype)[..., : shape[-1]]
    if kind == "vendor":
        return rs.Layout(shape, rng.choice(FORMATS).name, dtype=dtype)
    return rs.Layout(shape, "".join(letters) if kind == "permuted" else None, dtype=dtype)


def _copy(rng):
    dtype = _dtype(rng)
    shape = _shape(rng, dtype)
    return rs.ReorderProblem(_layout(rng, shape, dtype), _layout(rng, shape, dtype))


def _convert(rng, *, has_scales=False, **options):
    dtypes = _dtype(rng), _dtype(rng)
    shape = _shape(rng, *dtypes)
    if has_scales:
        axis = rng.randrange(len(shape))
        options["src_scale"] = tuple(size if dim == axis else 1 for dim, size in enumerate(shape))
    return rs.ReorderProblem(*[_layout(rng, shape, dtype) for dtype in dtypes], **options)


def _indexed(rng, problem_type):
    dtype = _dtype(rng)
    shape = _shape(rng, dtype)
    axis = rng.randrange(len(shape))
    count = rng.choice([shape[axis], rng.randint((shape[axis] + 1) // 2, shape[axis])])
    whole, part = _layout(rng, shape, dtype), _layout(rng, [*shape[:axis], count, *shape[axis + 1 :]], dtype)
    src, dst = (whole, part) if problem_type is TakeProblem else (part, whole)
    return problem_type(src, rs.Layout(count, dtype="s64"), dst, (axis,))


def _concatenate(rng):
    dtype = _dtype(rng)
    shape = _shape(rng, dtype)
    axis = rng.randrange(len(shape))
    seams = sorted({0, shape[axis], *rng.choices(range(shape[axis]), k=rng.randint(1, 3))})
    shapes = [[*shape[:axis], size, *shape[axis + 1 :]] for size in np.diff(seams).tolist()]
    return ConcatenateProblem(tuple(_layout(rng, each, dtype) for each in shapes), _layout(rng, shape, dtype), (axis,))


def _softmax(rng):
    dtype = rng.choice(_FLOATS)
    layout = _layout(rng, _shape(rng, dtype), dtype)
    axis = rng.randrange(layout.ndim)
    if rng.random() < 0.3:
        return rs.SoftmaxBackwardProblem(layout, layout, layout, axis)
    dst = layout if rng.random() < 0.7 else _layout(rng, layout.shape, dtype)
    return rs.SoftmaxProblem(layout, dst, axis, log=rng.random() < 0.2)


def _quantize(rng):
    dtype = rng.choice(_FLOATS[:-1])
    shape = _shape(rng, dtype, rank=2)
    scheme = rng.choice(_SCHEMES)
    groups = rng.choice([None, (1, -1), (-1, 1), (1, 128), (128, 128)]) if scheme[:3] in ("fp8", "int") else None
    return rs.QuantizeProblem(_layout(rng, shape, dtype), scheme, group_shape=groups)


def _dequantize(rng):
    forward = _quantize(rng)
    parts = forward.to, forward.scale_to, forward.zero_point_to
    return DequantizeProblem(forward.src, *parts, group_shape=forward.group_shape)


KINDS = {
    "copy": _copy,
    "convert": _convert,
    "scale": lambda rng: _convert(rng, has_scales=True),
    "accumulate": lambda rng: _convert(rng, accumulate=True),
    "take": lambda rng: _indexed(rng, TakeProblem),
    "put": lambda rng: _indexed(rng, PutProblem),
    "concatenate": _concatenate,
    "softmax": _softmax,
    "quantize": _quantize,
    "dequantize": _dequantize,
}


def drawn(kind, seed):
    """Return a valid problem of this kind whose arrays are not mostly padding."""
    rng = random.Random(f"{kind} {seed}")
    while True:
        try:
            problem = KINDS[kind](rng)
        except rs.Error:
            continue
        if all(layout.span <= 4 * layout.size + 1000 for layout in problem.signature.arrays.values()):
            return problem


def share_of_copy(problem):
    """Return the time of a copy that moves as many bytes, over that of the problem. The two take turns."""
    workload, executable = Workload(problem), tuned(problem)
    nbytes = sum(layout.dtype.nbytes(layout.span) for layout in problem.signature.arrays.values())
    x, y = np.ones((2, nbytes // 2), np.uint8)
    runs = (lambda: np.copyto(y, x)), lambda: executable.run(*workload.arguments)
    turns = [[min(_seconds(run) for _ in range(3)) for run in runs] for _ in range(2)]
    copy, own = map(min, zip(*turns, strict=True))
    return copy / own


def _seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"by default all of: {', '.join(KINDS)}")
    parser.add_argument("--count", type=int, default=300, help="the problems of each kind")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6, 10**9), help="the first; by default new")
    parser.add_argument("--worst", type=int, default=5, help="how many of each kind to print")
    arguments = parser.parse_args()
    if unknown := set(arguments.kinds) - set(KINDS):
        parser.error(f"There is no kind {unknown.pop()}. There are: {', '.join(KINDS)}.")
    rs.set_threads(1)
    shares = collections.defaultdict(list)
    seeds = range(arguments.seed, arguments.seed + arguments.count)
    for kind, seed in track([(kind, seed) for seed in seeds for kind in arguments.kinds or KINDS], transient=True):
        problem = drawn(kind, seed)
        shares[kind].append((share_of_copy(problem), problem.key))
    print(f"Seeds from {arguments.seed}, on one thread. Each figure is a share of a copy's speed.")
    for kind, rows in shares.items():
        mean = statistics.geometric_mean(share for share, _ in rows)
        cliffs = sum(share < CLIFF for share, _ in rows)
        print(f"\n{kind}: {mean:.0%} on average, and {cliffs} of {len(rows)} under {CLIFF:.0%}")
        for share, key in sorted(rows)[: arguments.worst]:
            print(f"  {share:5.1%}  {key}")


if __name__ == "__main__":
    main()
