"""oneDNN's reorder and softmax as our problems. benchdnn's command lines and the verbose log both end here."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride.arrays import Array
from restride.blocks import ceil_div
from restride.drivers.runner import SkipError, Task
from restride.errors import LayoutError
from restride.floats import integer_range
from restride.layout import Layout
from restride.problem import QuantizeProblem, ReorderProblem, SoftmaxBackwardProblem, SoftmaxProblem
from restride.problem.compensation import padded_like
from restride.problem.parameters import FLOATS

ALGORITHMS = {
    "softmax": (False, "nan"),
    "softmax_accurate": (False, "nan"),
    "logsoftmax": (True, "nan"),
    "softmax_log": (True, "nan"),
    "softmax_inf_as_zero": (False, "zero"),
    "softmax_accurate_inf_as_zero": (False, "zero"),
}
_MICROSCALED = {"f8_e4m3": "mxfp8", "f8_e5m2": "mxfp8_e5m2", "f4_e2m1": "mxfp4"}
ARGUMENTS = {"src": "src", "src0": "src", "dst": "dst"}
NUMBER = r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]{1,2})?"


class Quantity(NamedTuple):
    """A scale or a zero point."""

    mask: int  # bit d is set if it varies along dim d
    value: float | None = None
    groups: tuple[int, ...] = ()  # of the last dims
    found_by: str = ""  # "mx" or "dynamic_fp", if the primitive computes it from the data

    @property
    def is_grouped(self) -> bool:
        """A single value has no groups, whatever a log says."""
        return bool(self.groups and self.mask)


class Attributes(NamedTuple):
    scales: Mapping[str, Quantity] = {}  # of "src" and "dst"
    zero_points: Mapping[str, Quantity] = {}
    post_ops: Sequence[str] = ()
    tables: Mapping[str, int] = {}  # the mask of each compensation table, by our name for it

    @property
    def rules(self) -> list[str]:
        return [each.found_by for each in (*self.scales.values(), *self.zero_points.values()) if each.found_by]

    def beta(self) -> dict[str, float]:
        """The value of a sum, which is the only post-op that we offer."""
        if not self.post_ops:
            return {}
        name, *numbers = self.post_ops[0].split(":")
        if name != "sum" or len(self.post_ops) > 1:
            raise SkipError("post-ops other than sum")
        if numbers[1:] not in ([], ["0"]):
            raise SkipError("a sum with a zero point or a type of its own")
        try:
            beta = float(numbers[0]) if numbers else 1.0
        except ValueError:
            raise LayoutError(f"The sum in {self.post_ops[0]!r} takes a number, as in sum:0.5.") from None
        return {"beta": beta} if beta else {}


def reorder_task(src: Layout, dst: Layout, attributes: Attributes) -> Task:
    if attributes.rules:
        return _quantize_task(src, dst, attributes)
    values: dict[str, Any] = attributes.beta()
    shape = src.shape
    for side, point in attributes.zero_points.items():
        dtype = (src if side == "src" else dst).dtype
        if not dtype.is_integer:
            raise SkipError("invalid: a zero point on a float tensor")
        least, greatest = integer_range(dtype)
        if side == "dst" and not least <= (point.value or 0) <= greatest:
            raise SkipError("a zero point that the destination's type cannot hold")
    terms = {f"{side}_scale": each for side, each in attributes.scales.items()}
    terms |= {f"{side}_zero_point": each for side, each in attributes.zero_points.items()}
    # A problem has one group shape. Where two differ, the finest that both are made of stands for them.
    grouped = [((1,) * len(shape) + each.groups)[len(each.groups) :] for each in terms.values() if each.is_grouped]
    groups = tuple(math.gcd(*sizes) for sizes in zip(*grouped, strict=True)) or None
    if any(0 in each.groups for each in terms.values()):
        raise LayoutError("A group of scales or zero points has a size of 0. Sizes are 1 or more.")
    options: dict[str, Any] = {"accumulate": bool(values), "group_shape": groups}
    for name, (mask, value, own_groups, _) in terms.items():
        steps = groups if groups and own_groups else (1,) * len(shape)
        options[name] = tuple(ceil_div(size, steps[d]) if mask >> d & 1 else 1 for d, size in enumerate(shape))
        if value is not None:
            values[name] = _varied(name, value, options[name]) if mask else value
    for name, mask in attributes.tables.items():
        if dst.dtype != "s8" or mask >> len(shape):
            raise SkipError("invalid: compensation for a type other than s8, or along a dim that is not there")
        extents = [size if mask >> d & 1 else 1 for d, size in enumerate(dst.padded_shape)]
        options[name] = padded_like(Layout(extents, dtype="s32"), dst)
    return Task(ReorderProblem(src, dst, **options), values)


def _varied(name: str, value: float, shape: tuple[int, ...]) -> Array:
    """Spread scales or zero points around a given value. Equal values would hide a wrong index."""
    steps = np.arange(math.prod(shape)).reshape(shape) % 3
    if name.endswith("zero_point"):
        return value - steps if value > 1 else value + steps  # towards 0, so that the type still holds them
    return value * 2.0 ** (steps - 1)


def _quantize_task(src: Layout, dst: Layout, attributes: Attributes) -> Task:
    """oneDNN's `mx` is the OCP rule, which is our default."""
    if "dynamic_fp" in attributes.rules:
        raise SkipError("dynamic_fp scales")
    if list(attributes.scales) != ["dst"] or attributes.zero_points or attributes.beta() or attributes.tables:
        raise SkipError("mx scales other than the destination's, or with other attributes")
    if src.dtype not in FLOATS or dst.dtype.name not in _MICROSCALED:
        raise SkipError("invalid: mx scales other than from floats to f8 or f4")
    groups = ((1,) * src.ndim + (attributes.scales["dst"].groups or (32,)))[-src.ndim :]
    return Task(QuantizeProblem(src, _MICROSCALED[dst.dtype.name], group_shape=groups, to=dst))


def softmax_task(
    layouts: Sequence[Layout], axis: int, algorithm: str, attributes: Attributes, *, in_place: bool = False
) -> Task:
    """`layouts` are (src, dst), or going backward (dst, diff_dst, diff_src). oneDNN's two scales weigh the result."""
    values, (log, masked), dst = attributes.beta(), ALGORITHMS[algorithm], layouts[-1]
    if in_place and layouts[-2] != dst:
        raise SkipError("invalid: in place with differing types or layouts")
    if attributes.zero_points or attributes.rules or any(scale.mask for scale in attributes.scales.values()):
        raise SkipError("invalid: softmax with a zero point, or with a scale that varies")
    for dtype in (layout.dtype for layout in layouts):
        if dtype not in (*FLOATS, *["s8", "u8"] * (len(layouts) == 2)):
            raise SkipError(f"{dtype} softmax{' backward' * (len(layouts) > 2)}")
    if axis < 0:
        raise LayoutError(f"oneDNN takes no negative axis, such as {axis}. Count from 0.")
    scales = {
        side: {"src": 64.0, "dst": 0.5}[side] if s.value is None else s.value for side, s in attributes.scales.items()
    }
    options: dict[str, Any] = {"log": log, "accumulate": bool(values)}
    if len(layouts) > 2:
        if scales:
            raise SkipError("invalid: scales going backward")
        return Task(SoftmaxBackwardProblem(layouts[0], layouts[1], dst, (axis,), **options), values, in_place)
    options["masked"] = masked
    if "src" in scales:
        values["alpha"] = scales["src"]
    if "dst" in scales or dst.dtype.is_integer:
        options["dst_scale"], values["dst_scale"] = (), scales.get("dst", 1.0)
    return Task(SoftmaxProblem(layouts[0], dst, (axis,), **options), values, in_place)
