"""A reorder or a softmax, timed beside a plain copy and beside NumPy or, on a GPU, torch."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from restride.arrays import numpy_type
from restride.drivers import devices
from restride.drivers.runner import Task, Trial
from restride.drivers.verdict import Verdict
from restride.layout import Layout
from restride.ops.reorder import reorder
from restride.problem import ReorderProblem, SoftmaxProblem
from restride.tuning.timing import Run, race


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    source: str | None
    target: str | None
    axes: str | None = None
    softmax: int | None = None  # the axis


REAL_SHAPES = (
    Case("ResNet-50 input", (32, 3, 224, 224), "f32", "nhwc", "nchw"),
    Case("ResNet-50 activations", (8, 256, 56, 56), "f32", "nchw", "nhwc"),
    Case("ResNet-50 activations", (8, 256, 56, 56), "f32", "nchw", "nChw16c"),
    Case("ResNet-50 activations", (1, 1024, 14, 14), "f32", "nhwc", "nchw"),
    Case("ResNet-50 weights", (512, 512, 3, 3), "f32", "oihw", "OIhw16i16o"),
    Case("ResNet-50 weights", (512, 512, 3, 3), "s8", "oihw", "OIhw4i16o4i"),
    Case("1080p camera frame", (1080, 1920, 3), "u8", "hwc", "chw", axes="hwc"),
    Case("transformer weights", (4096, 4096), "bf16", "ab", "ba"),
    Case("transformer weights", (4096, 4096), "s8", "ab", "BA16a64b4a"),
    Case("attention scores", (12, 512, 512), "f32", "abc", "abc", softmax=2),
    Case("segmentation logits", (8, 21, 128, 128), "f32", "nchw", "nchw", softmax=1),
)


class Result(NamedTuple):
    verdict: Verdict
    nbytes: int  # read and written
    seconds: dict[str, float]  # of "restride", "copy", and "numpy" or "torch" if that can describe the layouts


def measure(case: Case, device: str = "cpu") -> Result:
    src, dst = (Layout(case.shape, each, dtype=case.dtype, axes=case.axes) for each in (case.source, case.target))
    problem = ReorderProblem(src, dst) if case.softmax is None else SoftmaxProblem(src, dst, (case.softmax,))
    trial = Trial(Task(problem), device=device)
    verdict, nbytes, contenders = trial.check(), trial.task.nbytes, dict[str, Run](restride=trial.run)
    library, plain = np, list[Any](np.ones(nbytes // 2, np.uint8) for _ in range(2))
    if device != "cpu":
        library, plain = devices.torch_for(device)[0], devices.uploaded(plain, device)
    if src.size and src.dtype.bits >= 8 and all(stride >= 0 for side in (src, dst) for *_, stride in side.blocks):
        contenders[library.__name__] = by_hand(library, trial, case.softmax)
    x, y = plain
    if device != "cpu":
        return Result(verdict, nbytes, devices.race(contenders | {"copy": lambda: y.copy_(x)}, device))
    seconds = race(contenders | {"memcpy": lambda: np.copyto(y, x), "threaded copy": lambda: reorder(x, out=y)})
    seconds["copy"] = min(seconds.pop("memcpy"), seconds.pop("threaded copy"))
    return Result(verdict, nbytes, seconds)


def by_hand(library: Any, trial: Trial, axis: int | None = None) -> Run:
    """The recipe that people write: merge the blocks, crop, compute, pad, split, copy, with views where possible."""
    src, dst = trial.problem.operands.values()
    x, y = (_digits(library, memory, layout, axis) for memory, layout in zip(trial.memories, (src, dst), strict=True))
    if axis is None and not src.is_padded and dst.strides is not None:
        y = y.reshape(x.shape)
        return lambda: y.__setitem__(..., x)
    widths = [(0, padded - size) for size, padded in zip(dst.shape, dst.padded_shape, strict=True)]

    def run() -> None:
        values = x.reshape(src.padded_shape)[tuple(map(slice, src.shape))]
        if axis is not None and library is np:
            values = np.exp(values - values.max(axis, keepdims=True))
            values /= values.sum(axis, keepdims=True)
        elif axis is not None:
            values = values.softmax(axis)
        if dst.is_padded and library is np:
            values = np.pad(values, widths)
        elif dst.is_padded:
            values = library.nn.functional.pad(values, [width for pair in widths[::-1] for width in pair])
        if axis is None or library is np or not dst.is_contiguous:  # torch's own result would do
            y[...] = values.reshape(y.shape)

    return run


def _digits(library: Any, memory: Any, layout: Layout, axis: int | None) -> Any:
    """A view with an axis for each block, in logical order. What is only moved is moved as integers."""
    dtype, blocks = layout.dtype, [block for dim in layout.dim_blocks for block in reversed(dim)]
    shape, strides = [size for size, _ in blocks], [stride for _, stride in blocks]
    name = f"int{dtype.bits}" if axis is None and dtype.bits <= 64 else dtype.long_name
    if library is not np:
        return memory.view(getattr(library, name)).as_strided(shape, strides)
    slots = memory.view(numpy_type(dtype) if name == dtype.long_name else name)
    return np.lib.stride_tricks.as_strided(slots, shape, [stride * dtype.itemsize for stride in strides])
