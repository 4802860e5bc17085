"""A quantised weight as views of a checkpoint's tensors, and how it is decoded."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np

from restride.arrays import Array
from restride.blocks import ceil_div
from restride.errors import LayoutError
from restride.ir.passes import group_counts
from restride.layout.pieces import pieces
from restride.ops.contiguous import ascontiguous
from restride.ops.quantize import dequantize_parts
from restride.ops.reorder import reorder
from restride.ops.slices import take
from restride.tensor import Tensor

# The number of elements that one reorder decodes, which bounds the memory for their f32 scales.
_CHUNK_ELEMENTS = 1 << 24
_SHUFFLED_CHUNK_ELEMENTS = 1 << 19  # with shuffled groups, every element needs a scale of its own

SCRATCH_ELEMENTS = 1 << 20  # the size of the f32 buffer between the two passes of a two-pass decoder


class Decodable(Protocol):
    """A quantised weight. Most are a `Weight`, and a convention whose arithmetic differs has a class of its own."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def validated(self) -> Decodable:
        """Return the weight ready to decode, or raise if its tensors do not fit together."""

    def decode(self, out: Tensor) -> None:
        """Write the weight's values to `out`, computed in f32 and rounded once."""


class Weight(NamedTuple):
    """A weight that equals `(values - zero_point) * (global_scale * scale)`, which is what `dequantize` computes.

    The last four fields describe conventions that depart from this formula. A weight that sets any of them has no
    `global_scale`, and is decoded by reorders with scales.
    """

    values: Tensor
    scale: Tensor
    group_shape: tuple[int, ...]  # -1 stands for a whole dimension
    zero_point: Array | int = 0
    global_scale: float | None = None

    scale_divisor: float | None = None  # divides the scales; a reciprocal in `global_scale` would round differently
    scale_divides: bool = False  # whether the values are divided by the scale instead of multiplied
    column_divisor: Tensor | None = None  # divides the result; never set together with `scale_divides` or `group_index`
    group_index: Array | None = None  # each column's group (g_idx), if the groups are shuffled

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def validated(self) -> Weight:
        """Check the shapes, resolve each -1 in `group_shape`, and drop a `group_index` that is in the usual order."""
        shape = self.shape
        if len(self.group_shape) != len(shape) or min(self.group_shape) < -1 or 0 in self.group_shape:
            raise LayoutError(f"Its values have the shape {shape}, which groups of {self.group_shape} do not suit.")
        group_shape = tuple(
            max(1, size if group < 0 else min(group, size)) for group, size in zip(self.group_shape, shape, strict=True)
        )
        counts = group_counts(shape, group_shape)
        description = f"{shape} in groups of {group_shape}"

        _check_shape("scales", self.scale.shape, counts, description)
        zero_point = self.zero_point
        if isinstance(zero_point, np.ndarray):
            _check_shape("zero points", zero_point.shape, counts, description)
            zero_point = zero_point.reshape(counts)
        if self.scale.dtype.family != "float":
            raise LayoutError(f"Its scales hold {self.scale.dtype}, and must be floats.")
        if self.column_divisor is not None:
            _check_shape("activation's scales", self.column_divisor.shape, shape[-1:], str(shape))

        group_index = self.group_index
        if group_index is not None:
            is_in_range = ((group_index >= 0) & (group_index < counts[-1])).all()
            if group_index.shape != shape[-1:] or not is_in_range:
                raise LayoutError(
                    f"Its g_idx does not give one of its {counts[-1]} groups to each of {shape[-1]} columns."
                )
            if np.array_equal(group_index, np.arange(shape[-1]) // group_shape[-1]):
                group_index = None
        scale = self.scale.reshape(counts)
        return self._replace(scale=scale, group_shape=group_shape, zero_point=zero_point, group_index=group_index)

    def decode(self, out: Tensor) -> None:
        if self.group_index is not None:
            self._decode_shuffled(out, self.group_index)
        elif self.scale_divisor or self.scale_divides or self.column_divisor is not None:
            self._decode_with_division(out)
        else:
            zero_point = self._zero_point_tensor()
            dequantize_parts.call(self.values, self.scale, zero_point, self.global_scale, self.group_shape, None, out)

    def _zero_point_tensor(self) -> Tensor | None:
        """Return a zero point for each group, or None if the zero point is the constant 0."""
        if isinstance(self.zero_point, np.ndarray):
            return Tensor(self.zero_point)
        return Tensor(np.broadcast_to(np.int16(self.zero_point), self.scale.shape)) if self.zero_point else None

    def _decode_with_division(self, out: Tensor) -> None:
        for chunk in pieces([out.layout, self.values.layout], _CHUNK_ELEMENTS, self.group_shape):
            groups = tuple(
                slice(span.start // size, ceil_div(span.stop, size))
                for span, size in zip(chunk, self.group_shape, strict=True)
            )
            scale = self._in_f32(self.scale[groups])
            terms: dict[str, Any] = {"dst_scale" if self.scale_divides else "src_scale": scale}
            if isinstance(self.zero_point, np.ndarray):
                terms["src_zero_point"] = self.zero_point[groups]
            elif self.zero_point:
                terms["src_zero_point"] = self.zero_point
            if self.column_divisor is not None:
                terms["dst_scale"] = self.column_divisor.reshape(1, -1)[:, chunk[-1]]
            reorder(self.values[chunk], out=out[chunk], group_shape=self.group_shape, **terms)

    def _decode_shuffled(self, out: Tensor, group_index: Array) -> None:
        """Gather a scale and a zero point for every element. All operands are transposed, so the gather takes rows."""
        whole_rows = (1, out.shape[1])
        for rows, _ in pieces([out.layout, self.values.layout], _SHUFFLED_CHUNK_ELEMENTS, whole_rows):
            terms: dict[str, Any] = {"src_scale": take(self._in_f32(self.scale[rows].transpose()), group_index)}
            if isinstance(self.zero_point, np.ndarray):
                terms["src_zero_point"] = take(ascontiguous(self.zero_point[rows].T, "f32"), group_index)
            elif self.zero_point:
                terms["src_zero_point"] = self.zero_point
            reorder(self.values[rows].transpose(), out=out[rows].transpose(), **terms)

    def _in_f32(self, scale: Tensor) -> Any:
        """Return a slice of the scales in f32, divided by any `scale_divisor`."""
        return reorder(scale, dtype="f32", dst_scale=self.scale_divisor)


def _check_shape(name: str, actual: tuple[int, ...], expected: tuple[int, ...], description: str) -> None:
    """Check the shape of scales or zero points. If the ranks differ, dimensions of size 1 are ignored."""
    if len(actual) == len(expected):
        is_match = actual == expected
    else:
        is_match = [size for size in actual if size != 1] == [size for size in expected if size != 1]
    if not is_match:
        raise LayoutError(f"Its {name} have the shape {actual}, but {description} needs {expected}.")
