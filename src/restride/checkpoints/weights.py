"""A quantised weight as views of a checkpoint's tensors, and how it is decoded."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np

from restride.arrays import Array
from restride.blocks import Block
from restride.dtypes import DTYPES
from restride.errors import LayoutError
from restride.layout import Layout
from restride.layout.pieces import pieces
from restride.ops.contiguous import ascontiguous
from restride.ops.reorder import reorder
from restride.ops.slices import take
from restride.problem.quantizing import scale_shape
from restride.tensor import Tensor

_PIECE = 1 << 24  # elements, whose scales are in memory at once
_SHUFFLED_PIECE = 1 << 19  # the same, where each has a scale of its own
SCRATCH = 1 << 20  # elements that a decoder of two passes holds in f32 between them


class Decodable(Protocol):
    """A quantised weight. Most are a `Weight`, and a convention whose arithmetic differs has a class of its own."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def checked(self) -> Decodable:
        """Return the weight ready to decode, or raise if its tensors do not fit together."""

    def decode(self, out: Tensor) -> None:
        """Write the weight's values, computed in f32 and rounded once."""


class Weight(NamedTuple):
    """A weight that is `(values - zero_point) * (scale * times / over) / column_divisor`."""

    values: Tensor
    scale: Tensor
    groups: tuple[int, ...]  # with -1 for a whole dim
    zero_point: Array | int = 0
    times: float | None = None
    over: float | None = None
    group_of: Array | None = None  # each column's group, where those are shuffled
    scale_divides: bool = False  # whether the values are divided by the scale instead
    column_divisor: Tensor | None = None  # never together with `group_of` or `scale_divides`

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def checked(self) -> Weight:
        """Check the shapes, resolve each -1 in `groups`, and drop a `group_of` that lists the groups in order."""
        shape = self.values.shape
        if len(self.groups) != len(shape) or min(self.groups) < -1 or 0 in self.groups:
            raise LayoutError(f"Its values have the shape {shape}, which groups of {self.groups} do not suit.")
        groups = tuple([max(1, size if n < 0 else min(n, size)) for n, size in zip(self.groups, shape, strict=True)])
        extents = scale_shape(shape, groups)
        scale, points = self.scale, self.zero_point
        _check_extents("scales", scale.shape, extents, f"{shape} in groups of {groups}")
        if isinstance(points, np.ndarray):
            _check_extents("zero points", points.shape, extents, f"{shape} in groups of {groups}")
        if scale.dtype.family != "float":
            raise LayoutError(f"Its scales hold {scale.dtype}, and must be floats.")
        if self.column_divisor is not None:
            _check_extents("activation's scales", self.column_divisor.shape, shape[-1:], str(shape))
        group_of = self.group_of
        if group_of is not None and (
            group_of.shape != shape[-1:] or not ((group_of >= 0) & (group_of < extents[-1])).all()
        ):
            raise LayoutError(
                f"Its g_idx does not give one of its {extents[-1]} groups to each of {shape[-1]} columns."
            )
        is_usual = group_of is None or np.array_equal(group_of, np.arange(shape[-1]) // groups[-1])
        points = points.reshape(extents) if isinstance(points, np.ndarray) else points
        return self._replace(
            scale=scale.reshape(extents), groups=groups, zero_point=points, group_of=None if is_usual else group_of
        )

    def decode(self, out: Tensor) -> None:
        if self.group_of is not None:
            return self._decode_shuffled(out, self.group_of)
        for piece in pieces([out.layout, self.values.layout], _PIECE, self.groups):
            own = tuple([slice(cut.start // n, -(-cut.stop // n)) for cut, n in zip(piece, self.groups, strict=True)])
            point = self.zero_point[own] if isinstance(self.zero_point, np.ndarray) else self.zero_point or None
            scale = reorder(self.scale[own], dtype="f32", src_scale=self.times, dst_scale=self.over)
            factors: dict[str, Any] = {"dst_scale" if self.scale_divides else "src_scale": scale}
            if self.column_divisor is not None:
                factors["dst_scale"] = self.column_divisor.reshape(1, -1)[:, piece[-1]]
            reorder(self.values[piece], out=out[piece], src_zero_point=point, group_shape=self.groups, **factors)
        return None

    def _decode_shuffled(self, out: Tensor, group_of: Array) -> None:
        """Each column takes its group's numbers. All is transposed, so that those are rows."""
        whole = (1, out.shape[1])
        for rows, _ in pieces([out.layout, self.values.layout], _SHUFFLED_PIECE, whole):
            scale = reorder(self.scale[rows].transpose(), dtype="f32", src_scale=self.times, dst_scale=self.over)
            point: Any = self.zero_point
            point = (
                take(ascontiguous(point[rows].T, "f32"), group_of) if isinstance(point, np.ndarray) else point or None
            )
            values, part = self.values[rows].transpose(), out[rows].transpose()
            reorder(values, out=part, src_scale=take(scale, group_of), src_zero_point=point)


def _check_extents(name: str, found: tuple[int, ...], extents: tuple[int, ...], weight: str) -> None:
    """Numbers of another rank than the weight's may differ by dims of 1."""
    agrees = [n for n in found if n != 1] == [n for n in extents if n != 1]
    if not agrees or (len(found) == len(extents) and found != extents):
        raise LayoutError(f"Its {name} have the shape {found}, but {weight} needs {extents}.")


def packed_along(words: Tensor, bits: int, count: int | None = None) -> Tensor:
    """The first `count` unsigned fields of each row of words, lowest bits first."""
    fields = words.view(f"u{bits}")
    if count is not None and words.shape[-1] != -(-count * bits // words.dtype.bits):
        raise LayoutError(f"Its words, {words.layout}, are not those of rows of {count} fields of {bits} bits.")
    return fields[..., :count]


def packed_interleaved(words: Tensor) -> Tensor:
    """The 4-bit fields of rows of 32-bit words, where a word holds the columns 0, 2, 4, 6, 1, 3, 5 and 7.

    >>> packed_interleaved(Tensor(np.int32([[0x75316420]]))).unpack().tolist()
    [[0, 1, 2, 3, 4, 5, 6, 7]]
    """
    rows, count = words.shape
    return words.view("u4").reshape(rows, count, 2, 4).transpose(0, 1, 3, 2).reshape(rows, 8 * count)


def packed_down(words: Tensor, bits: int, count: int | None = None) -> Tensor:
    """The same where each word holds neighbouring rows of one column. Any spare fields are padding.

    >>> packed_down(Tensor(np.uint16([[0x0321, 0x0654]])), 4, 3).unpack().tolist()
    [[1, 4], [2, 5], [3, 6]]
    """
    (rows, cols), each = words.shape, words.dtype.bits // bits
    if count is not None and rows != -(-count // each):
        raise LayoutError(f"Its words, {words.layout}, are not those of {count} rows of fields of {bits} bits.")
    blocks = [(Block(each, 1), Block(rows, each * cols)), (Block(cols, each),)]
    return words._seen_as(Layout((count or each * rows, cols), blocks=blocks, dtype=DTYPES[f"u{bits}"]))
