"""Quantising and dequantising weights of 30 to 100 MB: beside a copy, and beside the peers."""

import functools
import importlib.util
import math
import random
import warnings
from typing import NamedTuple

import numpy as np

import restride as rs
from measuring import copies, race
from peers import torch
from restride.arrays import numpy_type
from restride.reference import conversion, memory, quantizing

SWIZZLED = "nvidia:sf128x4"
KINDS = (
    ("mxfp8", None, SWIZZLED),
    ("mxfp4,rule=even", None, None),
    ("nvfp4", None, SWIZZLED),
    ("fp8", (-1, -1), None),
    ("fp8", (1, -1), None),
    ("fp8", (128, 128), None),
    ("int8", (1, -1), None),
    ("int4,scale=bf16", (1, 128), None),
    ("int4,zero_point=1", (1, 128), None),
    ("gguf:Q8_0", None, None),
    ("gguf:Q4_0", None, None),
)


class Case(NamedTuple):
    """A transposed weight is the source of a quantisation, or where a dequantisation is to go."""

    scheme: str
    groups: tuple | None
    scale_to: str | None
    weight: rs.Layout

    def __str__(self):
        return " ".join(str(each) for each in self if each)

    def quantize(self, x, **options):
        return rs.quantize(x, self.scheme, group_shape=self.groups, scale_to=self.scale_to, **options)


def drawn(seeds):
    """Each kind once for each seed. It is transposed for every third."""
    for seed in seeds:
        rng = random.Random(seed)
        for k, kind in enumerate(KINDS):
            dtype, cols = rng.choice(["bf16", "bf16", "f32"]), rng.choice([2560, 3584, 4096, 5120, 7168, 8192, 11008])
            rows = math.floor(rng.uniform(33e6, 1e8) / cols / (2 if dtype == "bf16" else 4) / 128) * 128
            yield Case(*kind, rs.Layout((rows, cols), "ab" if (seed + k) % 3 else "ba", dtype=dtype))


def _checked(case):
    """A weight and its quantisation. The reference is slow, so it sees only the first rows, and the largest value."""
    values = np.random.default_rng(0).standard_normal(case.weight.shape, np.float32)
    values[0, 0] = 8
    x = rs.reorder(values, case.weight, dtype=case.weight.dtype)
    q, top = case.quantize(x), x[:128].unpack()
    groups = tuple(map(min, q.group_shape, top.shape))
    got = q.values[:128].unpack().view(memory.slot_type(q.values.dtype))
    rows = {"values": 128, "scale": 128 // groups[0], "zero_point": 128 // groups[0]}
    parts = {name: getattr(q, name)[:n].unpack() for name, n in rows.items() if getattr(q, name) is not None}
    parts |= {} if q.global_scale is None else {"global_scale": q.global_scale.unpack()}
    back = conversion.encode(quantizing.dequantize(parts, groups), x.dtype).view(numpy_type(x.dtype))
    y = rs.dequantize(q, out=rs.empty(case.weight))
    if (got != quantizing.quantize(top, q.scheme, groups)["values"]).any() or (y[:128].unpack() != back).any():
        raise SystemExit(f"restride is wrong on {case}")
    return x, q


def beside_copy(seeds, *, backward):
    """Into a ready destination. The copy moves as many bytes as the weight and its quantisation hold."""
    for case in drawn(seeds):
        x, q = _checked(case)
        run = functools.partial(rs.dequantize, q, out=x) if backward else functools.partial(case.quantize, x, out=q)
        nbytes = sum(each.dtype.nbytes(each.layout.size) for each in (x, q.values, q.scale))
        yield race(str(case), [("restride", run), *copies(nbytes)])


def beside_peers(seeds, *, backward, compiled=False):
    """Every contender allocates its result, which is row-major. `compiled` puts the peer through torch.compile."""
    if not (torch and all(map(importlib.util.find_spec, ("torchao", "compressed_tensors", "gguf")))):
        return
    import quantizers

    for case in drawn(seeds):
        (x, _), dtype = _checked(case), quantizers.TYPES[case.weight.dtype.name]
        x = torch.from_numpy(x.data.view(np.uint8)).view(dtype).as_strided(x.shape, x.layout.strides)
        peer = quantizers.peer_for(case.scheme, case.groups, swizzled=bool(case.scale_to))
        ours, theirs = functools.partial(case.quantize, x), functools.partial(peer.quantize, x)
        if backward:
            ours = functools.partial(rs.dequantize, ours(), dtype)
            theirs = functools.partial(peer.dequantize, theirs(), dtype)
        if not compiled or (peer.name != "gguf" and (theirs := _compiled(theirs))):
            yield race(str(case), [(peer.name, theirs), ("restride", ours)])


def _compiled(run):
    """None if Inductor cannot compile it for a CPU, as with e8m0."""
    torch.compiler.reset()
    compiled = torch.compile(lambda: run(), dynamic=False)
    try:
        with warnings.catch_warnings(action="ignore"):
            compiled()
    except torch._inductor.exc.InductorError:
        return None
    return compiled
