"""The moves between two reorders, on the jobs that they are for, at 0.3 to 80 MB. Each writes a ready destination.

In place of a copy stands a plain reorder of the same bytes: the same transposition, or for the others the same layouts
with nothing joined or looked up. A peer that has no `out=` copies its view into the destination.
"""

import math
import random

import einops
import numpy as np

import restride as rs
from measuring import race
from peers import torch


def _array(shape, dtype):
    x = rs.empty(rs.Layout(shape, dtype=dtype)).data
    x.reshape(-1)[:] = np.resize(np.arange(251, dtype=x.dtype), x.size)
    return x


def _count(rng, nbytes):
    """How many things of so many bytes."""
    return max(1, round(math.exp(rng.uniform(math.log(3e5), math.log(8e7))) / nbytes))


def _rearranging(x, pattern, parts, **sizes):
    """`parts` is the pattern with nothing merged, which gives a view."""
    want, view = einops.rearrange(x, pattern, **sizes), einops.rearrange(x, parts, **sizes)
    out = _array(want.shape, x.dtype)
    split = out.reshape(view.shape)
    contenders = {
        "restride": lambda: rs.rearrange(x, pattern, out=out, **sizes),
        "copy": lambda: rs.reorder(view, out=split),
        "einops on numpy": lambda: np.copyto(split, einops.rearrange(x, parts, **sizes)),
    }
    if torch:
        source, target = torch.from_numpy(x), torch.from_numpy(split)
        contenders["einops on torch"] = lambda: target.copy_(einops.rearrange(source, parts, **sizes))
    return f"{rs.Layout.of(x)} {pattern}", contenders, out, want


def patches(rng):
    side, patch, dtype = (
        *rng.choice([(224, 16), (224, 14), (336, 14), (512, 8), (448, 32)]),
        rng.choice(["f32", "f16", "u8"]),
    )
    x = _array((_count(rng, 3 * side * side * rs.Layout(1, dtype=dtype).nbytes), 3, side, side), dtype)
    x, inner = (
        rng.choice([x, rs.ascontiguous(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)]),
        rng.choice(["p q c", "c p q"]),
    )
    left = "b c (h p) (w q) ->"
    return _rearranging(x, f"{left} b (h w) ({inner})", f"{left} b h w {inner}", p=patch, q=patch)


def heads(rng):
    count, width, tokens, dtype = (
        rng.choice([8, 12, 32]),
        rng.choice([64, 80, 128]),
        rng.choice([77, 197, 512]),
        rng.choice(["f32", "f16"]),
    )
    fused = rng.choice([1, 1, 3])
    x = _array((_count(rng, 3 * tokens * count * width * fused), tokens, fused * count * width), dtype)
    if fused == 1 and rng.random() < 0.5:
        return _rearranging(x.reshape(-1, count, tokens, width), "b h s d -> b s (h d)", "b h s d -> b s h d")
    left, inner = "b s (k h d) ->", rng.choice(["s d", "s d", "d s"])
    return _rearranging(x, f"{left} k (b h) {inner}", f"{left} k b h {inner}", k=fused, h=count)


def fused(rng):
    width, dtype, axis = rng.choice([512, 768, 1024, 2048, 3072]), rng.choice(["f32", "f16"]), rng.choice([0, 0, 1])
    rows = rng.choice([[width] * 3, [width, width // 4, width // 4], [width * 8 // 3] * 2])
    xs = [_array((count, width) if axis == 0 else (width, count), dtype) for count in rows]
    want, format = np.concatenate(xs, axis), rng.choice(["ab", "ab", "ba", "AB16b16a"])
    whole, out = rs.reorder(want).data, rs.empty(rs.Layout(want.shape, format, dtype=dtype))
    contenders = {"restride": lambda: rs.concatenate(xs, axis, out=out), "copy": lambda: rs.reorder(whole, out=out)}
    if format.islower():
        view = out.data.T if format == "ba" else out.data
        contenders["numpy"] = lambda: np.concatenate(xs, axis, out=view)
        if torch:
            sources, target = list(map(torch.from_numpy, xs)), torch.from_numpy(view)
            contenders["torch"] = lambda: torch.cat(sources, axis, out=target)
    return f"{'+'.join(map(str, rows))} of {width} along {axis} > {out.layout}", contenders, out, want


def paged(rng):
    """A quarter of a cache is moved. A slice is a page, or one token of a page."""
    count, width, page, dtype = (
        rng.choice([2, 8]),
        rng.choice([64, 128]),
        rng.choice([1, 16, 32]),
        rng.choice(["f16", "u8"]),
    )
    slices, puts = _count(rng, 2 * count * width * page), rng.random() < 0.5
    cache, part = (_array((n, page, count, width), dtype) for n in (4 * slices, slices))
    indices, plain = (
        np.random.default_rng(rng.getrandbits(32)).permutation(4 * slices)[:slices],
        _array(part.shape, dtype),
    )
    whole, few, chosen = map(torch.from_numpy, (cache, part, indices)) if torch else [None] * 3
    if puts:
        contenders = {
            "restride": lambda: rs.put(cache, indices, part),
            "numpy": lambda: cache.__setitem__(indices, part),
        }
        contenders |= {"torch": lambda: whole.index_copy_(0, chosen, few)} if torch else {}
        (want := np.zeros_like(cache))[indices] = part
    else:
        contenders = {"restride": lambda: rs.take(cache, indices, out=part)}
        contenders["numpy"] = lambda: np.take(cache, indices, 0, part, "clip")  # which, unlike "raise", has no buffer
        contenders |= {"torch": lambda: torch.index_select(whole, 0, chosen, out=few)} if torch else {}
        want = cache[indices]
    contenders["copy"] = lambda: rs.reorder(part, out=plain)
    return f"{'put' if puts else 'take'} {rs.Layout.of(part)}", contenders, cache if puts else part, want


JOBS = {"patches": patches, "heads": heads, "fused": fused, "paged": paged}


def suite(name, seeds):
    for rng in map(random.Random, seeds):
        for _ in range(6):
            case, contenders, out, want = JOBS[name](rng)
            for contender, run in contenders.items():
                rs.reorder(np.broadcast_to(np.uint8(0), want.shape), out=out)
                run()
                if contender != "copy" and not np.array_equal(rs.ascontiguous(out), want):
                    raise SystemExit(f"{contender} is wrong on {case}")
            yield race(case, list(contenders.items()))
