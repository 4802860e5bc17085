"""What a call costs: small calls that are repeated, and the first use of a shape. Allocation is included.

The peers use their fastest idioms. On NumPy's arrays restride races both NumPy and torch, each on arrays of its own. On
torch's tensors it races torch.
"""

import itertools
import math
import statistics
import time
import timeit

import ml_dtypes
import numpy as np

import restride as rs
from measuring import Row
from peers import torch

_SMALL_SHAPES = ((4, 4), (16, 16), (20, 50), (64, 64))
_NUMPY_SOFTMAX = "e = np.exp(x - x.max(-1, keepdims=True)); e /= e.sum(-1, keepdims=True); y = e"

# For each job, the statements of restride, NumPy and torch. Each leaves its result in `y`.
_SMALL_JOBS = {
    "ascontiguous": ("y = rs.ascontiguous(xt)", "y = np.ascontiguousarray(xt)", "y = xt.contiguous()"),
    "softmax": ("y = rs.softmax(x)", _NUMPY_SOFTMAX, "y = x.softmax(-1)"),
    "take": ("y = rs.take(x, indices)", "y = x.take(indices, 0)", "y = x.index_select(0, indices)"),
    "put": ("rs.put(y, indices, x)", "y[indices] = x", "y.index_copy_(0, indices, x)"),
    "zero_pad": ("rs.zero_pad(padded)", "y[:, -1, -3:] = 0", "y[:, -1, -3:] = 0"),
    "Plan": ("plan(xt, y)", "y[...] = xt", "y.copy_(xt)"),
}


def small(_):
    """Repeated calls on 16 to 4,096 elements."""
    for job, (ours, numpys, torchs) in _SMALL_JOBS.items():
        for shape in _SMALL_SHAPES:
            sides = {"numpy": (numpys, _small_names(job, shape, np.asarray))}
            if torch:
                sides["torch"] = torchs, _small_names(job, shape, torch.from_numpy)
            for library, wrap in [("numpy", np.asarray), *([("torch", torch.from_numpy)] if torch else [])]:
                peers = sides if library == "numpy" else {"torch": sides["torch"]}
                times = _per_call({"restride": (ours, _small_names(job, shape, wrap)), **peers})
                yield Row(f"{job} {shape} of {library}", times.pop("restride"), times)


def _small_names(job, shape, wrap):
    rng = np.random.default_rng(0)
    rows, cols = shape
    x = wrap(rng.random(shape, np.float32))
    names = {"rs": rs, "np": np, "x": x, "xt": x.T, "indices": wrap(rng.permutation(rows))}
    if job == "zero_pad":
        block = 4 if cols % 16 else 16
        layout = rs.Layout((rows, math.ceil(cols / block) * block - 3), f"aB{block}b")
        y = wrap(np.ones(layout.storage_shape, np.float32))
        return names | {"y": y, "padded": rs.Tensor(y, layout)}
    y = wrap(np.zeros(shape[::-1] if job == "Plan" else shape, np.float32))
    plan = rs.plan(rs.ReorderProblem(rs.Layout.of(x.T), rs.Layout.of(y))) if job == "Plan" else None
    return names | {"y": y, "plan": plan}


def _per_call(sides, rounds=15, calls=2000):
    """Return the best time of each side, which is a statement and its names. The sides take turns."""
    results = []
    for statement, names in sides.values():
        exec(statement, names)
        results.append(np.asarray(names["y"]))
    if not all(np.allclose(result, results[0]) for result in results):
        raise SystemExit(f"The results of {sides['restride'][0]} differ.")
    timers = {
        who: timeit.Timer(statement, "y = globals()['y']", globals=names) for who, (statement, names) in sides.items()
    }
    turns = [{who: timer.timeit(calls) / calls for who, timer in timers.items()} for _ in range(rounds)]
    return {who: min(turn[who] for turn in turns) for who in sides}


def _numpy_softmax(x):
    result = np.exp(x - x.max(-1, keepdims=True))
    result /= result.sum(-1, keepdims=True)
    return result


def _numpy_fp8(x):
    scale = np.abs(x).max(-1, keepdims=True) / 448
    return (x / scale).astype(ml_dtypes.float8_e4m3fn)


def _torch_fp8(x):
    return (x / (x.abs().amax(-1, keepdim=True) / 448)).to(torch.float8_e4m3fn)


def _transposed(rng, elements, pool):
    rows = round(math.sqrt(elements) * rng.uniform(0.5, 2))
    return _view(pool, (rows, elements // rows)).T


def _permuted(rank):
    def draw(rng, elements, pool):
        shape = [2] * rank
        while math.prod(shape) < 0.8 * elements:
            shape[rng.integers(rank)] += 1
        while (x := _view(pool, shape).transpose(rng.permutation(rank))).flags.c_contiguous:
            pass
        return x

    return draw


def _rows(rng, elements, pool):
    heads = rng.choice([8, 12, 16, 32])
    return _view(pool, (heads, elements // heads))


def _tokens(rng, elements, pool):
    width = 64 if elements < 1 << 16 else 256  # so that there are enough different numbers of tokens
    return _view(pool, (elements // width, width))


def _ragged(count):
    def draw(rng, elements, pool):
        ends = np.sort(rng.choice(elements // 16, count, replace=False)) + 1
        return np.split(_view(pool, (ends[-1], 16)), ends[:-1])

    return draw


def _view(pool, shape):
    return pool[: math.prod(shape)].reshape(shape)


_CONTIGUOUS = rs.ascontiguous, np.ascontiguousarray, lambda x: x.contiguous()
_CONCATENATE = rs.concatenate, np.concatenate, lambda xs: torch.cat(xs)

# For each job, how its argument is drawn, and the functions of restride, NumPy and torch.
_NEW_SHAPE_JOBS = {
    "transpose": (_transposed, *_CONTIGUOUS),
    **{f"permutation of rank {rank}": (_permuted(rank), *_CONTIGUOUS) for rank in (3, 5, 8, 14)},
    "softmax over a new row length": (_rows, rs.softmax, _numpy_softmax, lambda x: x.softmax(-1)),
    "fp8 for each token": (_tokens, lambda x: rs.quantize(x, "fp8", group_shape=(1, -1)), _numpy_fp8, _torch_fp8),
    **{f"concatenation of {count} ragged arrays": (_ragged(count), *_CONCATENATE) for count in (4, 60)},
}
_NEW_SHAPE_BYTES = ((50e3, 100e3), (300e3, 600e3), (2e6, 4e6))


def new_shapes(seeds, rounds=12, calls=10):
    """The first use of a shape. Other shapes have come before it, so the kernels are loaded."""
    rng = np.random.default_rng(list(seeds))
    pool = rng.random(1 << 21, np.float32) + 0.5
    for job, (draw, ours, numpys, torchs) in _NEW_SHAPE_JOBS.items():
        for least, most in _NEW_SHAPE_BYTES:
            seen = set()

            def unseen(draw=draw, least=least, most=most, seen=seen):
                for _ in range(1000):
                    x = draw(rng, int(rng.uniform(least, most)) // 4, pool)
                    key = str([(each.shape, each.strides) for each in (x if isinstance(x, list) else [x])])
                    if key not in seen:
                        seen.add(key)
                        return x
                raise SystemExit(f"There are too few different shapes of {least:.0f} to {most:.0f} bytes.")

            for x in [unseen() for _ in range(3 * calls)]:
                _check(job, ours(x), numpys(x))
            sides = {"restride": ours, "numpy": numpys} | ({"torch": torchs} if torch else {})
            orders = itertools.islice(itertools.cycle(itertools.permutations(sides.items())), rounds)
            turns = [_once_each(dict(order), [unseen() for _ in range(calls)]) for order in orders]
            times = {who: statistics.median(turn[who] for turn in turns) for who in sides}
            yield Row(f"{job}, {least / 1e3:.0f} to {most / 1e3:.0f} kB", times.pop("restride"), times)


def _once_each(sides, arguments):
    """Return each side's mean time for one call on each argument. The inputs are in the cache for all alike."""
    times = {}
    for who, run in sides.items():
        given = [_as_torch(x) for x in arguments] if who == "torch" else arguments
        np.concatenate(arguments[0]) if isinstance(arguments[0], list) else arguments[0].copy()
        start = time.perf_counter()
        for x in given:
            run(x)
        times[who] = (time.perf_counter() - start) / len(given)
    return times


def _as_torch(x):
    return [torch.from_numpy(each) for each in x] if isinstance(x, list) else torch.from_numpy(x)


def _check(job, got, want):
    if isinstance(got, rs.Quantized):
        is_right = np.allclose(got.values.unpack().astype(np.float32), want.astype(np.float32), rtol=0.13)
    else:
        is_right = np.allclose(got, want)
    if not is_right:
        raise SystemExit(f"restride is wrong on a {job}")
