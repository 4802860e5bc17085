"""Where each element of a tensor lives in memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NoReturn

from restride import arrays, notation
from restride.arrays.torch_tensors import holds_pairs
from restride.arrays.tracing import untraced
from restride.blocks import (
    Block,
    Dim,
    UndecidedError,
    capacity,
    digits_at,
    normalized,
    offset_in,
    offset_range,
    overlaps,
)
from restride.dtypes import DType, as_dtype
from restride.errors import LayoutError, Option, OutOfRangeError
from restride.layout import checks, reshaping, slicing, storage
from restride.notation.nesting import Placement
from restride.notation.text import LayoutText, spell_out, strided
from restride.pickling import reduced, restores
from restride.support.lazy import lazy

_MAX_BITS = 8 * 2**63


class Layout:
    """An element type, a logical shape, and the offset of every index. Immutable.

    Give at most one of `format`, `strides` and `blocks`; with none the layout is row-major. Strides and offsets count
    elements. `axes` gives the shape's dims letters for `format` and `pitch` to use, and never permutes the shape.
    `pitch` widens the strides of some dims, in bytes. `offset=None` is the least that keeps every slot at 0 or above.

    >>> layout = Layout((2, 17, 5, 5), "nChw16c")
    >>> print(layout, layout.padded_shape, layout.storage_shape)
    f32[2,17,5,5]:aBcd16b (2, 32, 5, 5) (2, 2, 5, 5, 16)
    >>> layout.offset_of((1, 16, 0, 1))
    1216

    Layouts are equal when they put every slot in the same place, however they were written:

    >>> Layout((2, 32, 1, 1), "nChw16c") == Layout((2, 32, 1, 1), "nchw")
    True
    """

    shape: tuple[int, ...]
    dtype: DType
    offset: int
    _order: tuple[int, ...] | None
    _is_rebased = False  # or not known to be
    _reach: tuple[int, int]  # the lowest and highest slot, from the offset
    _trailing_padding = 0  # slots after the highest that a vendor reads. Like `_order`, it is no part of equality.
    _fill = 0  # the bits that the padding gets unless a call gives a fill. Equality ignores them too.

    @untraced
    def __init__(
        self,
        shape: Sequence[int] | int,
        format: str | None = None,
        *,
        dtype: object = "f32",
        strides: Sequence[int] | None = None,
        blocks: Sequence[Sequence[tuple[int, int]]] | None = None,
        offset: int | None = None,
        axes: str | None = None,
        pitch: notation.Pitch | None = None,
    ) -> None:
        sizes, element = checks.checked_shape(shape), as_dtype(dtype)
        if axes is not None:
            notation.check_axes(axes, len(sizes))
        if (format is not None or pitch is not None) + (strides is not None) + (blocks is not None) > 1:
            raise LayoutError(
                "Give only one of a format (with its ",
                Option("pitch="),
                "), strides= and blocks=: each fixes the others.",
            )
        if strides is not None:
            placement = Placement(strided(sizes, checks.integers(strides, "strides=")))
        elif blocks is not None:
            placement = Placement(checks.given_blocks(blocks))
        else:
            placement = notation.place(format, notation.Request(sizes, element, axes), pitch)
        dims, order, tail, fill = placement
        if fill.bit_length() > element.bits:
            raise LayoutError(f"The fill {fill:#x} has more bits than {element}. Give the bits of one element.")
        if strides is None:
            checks.check_blocks_hold(sizes, dims)
        vars(self).update(written_blocks=dims, _order=order and tuple(order), _trailing_padding=tail)
        self._set_extent(sizes, element, chain(*dims), None if offset is None else checks.integer(offset, "offset="))
        self._set_fill(fill)
        if tail and 8 * self.nbytes > _MAX_BITS:
            raise _too_large(element, sizes)

    def _set_fill(self, fill: int) -> None:
        if fill and self.is_padded:
            vars(self)["_fill"] = fill

    def _set_extent(
        self, shape: tuple[int, ...], dtype: DType, blocks: Iterable[tuple[int, int]], offset: int | None
    ) -> None:
        low, high = (0, -1) if 0 in shape else offset_range(blocks)
        offset = -low if offset is None else offset
        if offset + low < 0:
            raise LayoutError(f"With offset={offset} the layout reaches slot {offset + low}. It needs at least {-low}.")
        if (offset + high + 1) * dtype.bits > _MAX_BITS:
            raise _too_large(dtype, shape)
        vars(self).update(shape=shape, dtype=dtype, offset=offset, _reach=(low, high))

    @staticmethod
    def _assemble(
        shape: Sequence[int],
        dtype: DType,
        dims: Sequence[Dim],
        offset: int | None,
        order: Sequence[int] | None = None,
        tail: int = 0,
        fill: int = 0,
    ) -> Layout:
        """A layout from parts that are known to fit together."""
        layout = object.__new__(Layout)
        vars(layout).update(written_blocks=tuple(dims), _order=order and tuple(order), _trailing_padding=tail)
        layout._set_extent(tuple(shape), dtype, chain(*dims), offset)
        layout._set_fill(fill)
        return layout

    @staticmethod
    def _strided(shape: Sequence[int], dtype: DType, strides: Sequence[int] | None = None) -> Layout:
        """The same for an array's own shape and strides, which are row-major by default.

        Every new shape of a call makes these, so it notes what the strides show, and leaves the blocks until needed.
        """
        shape = tuple(shape) if len(shape) <= checks.MAX_RANK else checks.checked_shape(shape)
        steps = tuple([math.prod(shape[k + 1 :]) or 1 for k in range(len(shape))] if strides is None else strides)
        layout = object.__new__(Layout)
        layout._set_extent(shape, dtype, zip(shape, steps, strict=True), None)
        known = vars(layout)
        known.update(_order=None, strides=steps, padded_shape=shape, is_padded=False)
        if strides is None:
            known["is_overlapping"] = False
        if min(shape, default=2) > 1:
            known["_is_rebased"] = True
        return layout

    @classmethod
    @untraced
    def of(cls, array: object) -> Layout:
        """The layout of a NumPy or torch view exactly as it lies, counted from its lowest element.

        >>> import numpy as np
        >>> print(Layout.of(np.zeros((3, 4), np.uint8)[:, ::-2]))
        u8[3,2]:strides(4,-2)
        """
        if isinstance(known := getattr(array, "layout", None), Layout):
            return known
        library, held, shape, strides = arrays.read(array, aliased=True).metadata
        if holds_pairs(held):
            return cls._of_pairs(shape, strides)
        return cls(shape, strides=library.element_strides(shape, strides, as_dtype(held)), dtype=held)

    @staticmethod
    def _of_pairs(shape: Sequence[int], strides: Sequence[int]) -> Layout:
        """A view whose items are pairs of f4_e2m1 along its last dim, so that 3 x 2 of them are 3 x 4 elements."""
        *outer, (size, stride) = [*zip(shape, strides, strict=True)] or [(1, 1)]
        dims = [[Block(n, 2 * step)] for n, step in outer]
        last = [Block(2 * size, 1)] if stride == 1 or size < 2 else [Block(2, 1), Block(size, 2 * stride)]
        return Layout([*shape[:-1], 2 * size], blocks=[*dims, last], dtype="f4_e2m1")

    @classmethod
    def parse(cls, text: str, *, axes: str | None = None, pitch: notation.Pitch | None = None) -> Layout:
        """Read what `str` wrote, with the format in any notation, or a line that another program printed.

        >>> Layout.parse("f32[3,5]{1,0:T(2,2)}"), Layout.parse("src:s8:p:blocked:aB4b::f0 3x5")
        (Layout.parse('f32[3,5]:AB2a2b'), Layout.parse('s8[3,5]:aB4b'))
        """
        (_, shape, format, offset), dtype = notation.parse_full_layout(text)
        if format is not None and axes is not None:
            format = notation.rename_tag_letters(format, len(shape), axes)
        return cls(shape, format, dtype=dtype, offset=offset, axes=axes, pitch=pitch)

    # Sizes

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @lazy
    def padded_shape(self) -> tuple[int, ...]:
        return tuple([size and capacity(dim) for size, dim in zip(self.shape, self.written_blocks, strict=True)])

    @property
    def padding_size(self) -> int:
        """The number of slots whose index lies past the shape."""
        return math.prod(self.padded_shape) - self.size

    @property
    def lowest(self) -> int:
        """The lowest slot reached."""
        return self.offset + self._reach[0]

    @property
    def span(self) -> int:
        """The number of slots from the lowest reached to the highest, padding and holes included."""
        return self._reach[1] - self._reach[0] + 1

    @property
    def nbytes(self) -> int:
        """The bytes from slot 0 to the highest slot reached, and the tail if a vendor's format has one."""
        return self.dtype.nbytes(self._slot_count)

    @property
    def _slot_count(self) -> int:
        low, high = self._reach
        return self.offset + high + 1 + self._trailing_padding if high >= low else 0

    @lazy
    def _origin(self) -> int:
        """The byte, counted from slot 0, in which the element at index 0 lies. A buffer's address points there."""
        return self.offset * self.dtype.bits // 8

    @lazy
    def _extent(self) -> tuple[int, int]:
        """The bytes `(lowest, end)` that the layout reaches, counted from that of its element at index 0."""
        (low, high), bits = self._reach, self.dtype.bits
        half = self.offset * bits % 8
        return ((half + low * bits) // 8, (half + (high + 1) * bits + 7) // 8) if high >= low else (0, 0)

    # Structure

    @lazy
    def written_blocks(self) -> tuple[Dim, ...]:
        """Each dim's blocks `(size, stride)` as they were given, lowest digit first."""
        return strided(self.shape, vars(self)["strides"])

    @lazy
    def dim_blocks(self) -> tuple[Dim, ...]:
        """The same in normal form, which is what equality compares. An empty layout has none."""
        return ((),) * self.ndim if 0 in self.shape else tuple(map(normalized, self.written_blocks))

    @lazy
    def strides(self) -> tuple[int, ...] | None:
        """One stride for each dim, or None if a dim is padded or has several blocks."""
        dims = [normalized(dim) or dim[-1:] for dim in self.written_blocks]
        if self.padded_shape != self.shape or any(len(dim) > 1 for dim in dims):
            return None
        return tuple(dim[0].stride for dim in dims)

    @property
    def blocks(self) -> tuple[tuple[int, int, int], ...]:
        """Every block of the normal form as `(dim, size, stride)`, fastest first."""
        return _by_stride(self.dim_blocks)

    @property
    def inner_blocks(self) -> tuple[tuple[int, int, int], ...]:
        """The blocks as written, less each dim's highest digit, as `(dim, size, stride)`, fastest first."""
        return _by_stride([dim[:-1] for dim in self.written_blocks])

    @property
    def block_shape(self) -> tuple[int, ...]:
        """For each dim, the product of its inner blocks."""
        return tuple(capacity(dim[:-1]) for dim in self.written_blocks)

    @lazy
    def storage_shape(self) -> tuple[int, ...]:
        """The shape of the memory itself: every block as written, slowest first. Flat if not packed, or with a tail."""
        if self._trailing_padding or not self.is_packed:
            return (self._slot_count,)
        sizes = [digit.size for digit in self._storage_order]
        return tuple(sizes) if math.prod(sizes) == self.span else self.padded_shape

    @lazy
    def tag(self) -> str | None:
        """The abc-style oneDNN tag, or None where no tag fits."""
        tag = storage.tag_of(self.shape, self.written_blocks, self._storage_order)
        return None if tag is None else str(tag)

    @lazy
    def _storage_order(self) -> list[storage.Digit]:
        return storage.storage_order(self.written_blocks, self._order)

    # Kinds

    @lazy
    def is_padded(self) -> bool:
        return self.span > 0 and self.padded_shape != self.shape

    @lazy
    def is_overlapping(self) -> bool:
        """Whether a slot is reached twice. Also True for the rare tangle that a bounded search cannot clear."""
        try:
            return overlaps([block for dim in self.dim_blocks for block in dim])
        except UndecidedError:
            return True

    @lazy
    def is_packed(self) -> bool:
        """Whether every slot of the span is reached exactly once. The layout may be padded, and in any order."""
        return _is_dense([(size, abs(stride)) for _, size, stride in self.blocks])

    @lazy
    def is_contiguous(self) -> bool:
        """Whether the layout is packed, unpadded and row-major."""
        if self.strides is None or 0 in self.shape:
            return not self.is_padded and not self.size
        return _is_dense(zip(self.shape[::-1], self.strides[::-1], strict=True))

    # Indices and offsets

    def offset_of(self, index: Sequence[int] | int) -> int:
        """The slot of an element, or of an index in the padding."""
        at = checks.integers(index, "An index")
        if len(at) != self.ndim or not all(0 <= i < size for i, size in zip(at, self.padded_shape, strict=True)):
            raise OutOfRangeError(f"The index {at} is outside {self}, whose padded shape is {self.padded_shape}.")
        return self.offset + sum(map(offset_in, self.dim_blocks, at))

    def index_at(self, offset: int) -> tuple[int, ...] | None:
        """The index that reaches a slot: past the shape in padding, None in a hole or outside the span.

        Where several do, it is one of them.
        """
        distance = checks.integer(offset, "An offset") - self.offset
        try:
            digits = next(digits_at([block for dim in self.dim_blocks for block in dim], distance), None)
        except UndecidedError:
            raise LayoutError(f"The strides of {self} are too tangled to search for slot {offset}.") from None
        if digits is None or not self.span:
            return None
        each = iter(digits)
        return tuple(sum(next(each) * capacity(dim[:level]) for level in range(len(dim))) for dim in self.dim_blocks)

    # Views

    def transpose(self, *axes: Any) -> Layout:
        """The same memory with its dims in the order `axes`, or reversed, as `numpy.transpose` has it."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if given is None else checks.integers(given, "axes")
        picks = [axis + self.ndim * (axis < 0) for axis in order]
        if sorted(picks) != list(range(self.ndim)):
            raise LayoutError(f"axes {tuple(order)} must name each of the {self.ndim} dims of {self} once.")
        shape, dims = [self.shape[axis] for axis in picks], [self.written_blocks[axis] for axis in picks]
        return self._assemble(
            shape, self.dtype, dims, self.offset, self._order_among(picks), self._trailing_padding, self._fill
        )

    def reshape(self, *shape: Any) -> Layout:
        """The same memory under another shape, read in row-major order. Refused if data would have to move."""
        given = checks.integers(shape[0] if len(shape) == 1 else shape, "A shape")
        sizes = checks.checked_shape(reshaping.resolved_shape(self.shape, given))
        if sizes == self.shape:
            return self
        dims = reshaping.reshaped(self.shape, self.written_blocks, sizes)
        return self._assemble(sizes, self.dtype, dims, self.offset, None, self._trailing_padding, self._fill)

    def _reinterpreted(self, dtype: DType) -> Layout:
        """See `Tensor.view`."""
        old, new, shape, dims = self.dtype.bits, dtype.bits, list(self.shape), self.written_blocks
        if old == new:
            return self._assemble(shape, dtype, dims, self.offset, self._order, self._trailing_padding, self._fill)
        if not shape:
            raise LayoutError(f"{self} has no dim to hold elements of {dtype}. Reshape it to (1,) first.")
        axis = self.ndim - 1 if self.is_contiguous else self._storage_order[-1].dim
        shape[axis], odd = divmod(shape[axis] * old, new)
        if not (self.size or odd):
            return Layout(shape, dtype=dtype)
        mend = (
            f"Use restride.reorder(t).view('{dtype}')" if self.shape[-1] * old % new == 0 else "Slice or pad that dim"
        )
        if odd or self.offset * old % new or not (blocks := reshaping.retyped(dims, axis, old, new)):
            raise LayoutError(
                f"The elements of {self} do not lie in whole, aligned runs of {new // old} along its fastest dim, "
                f"{axis}, so they make no {dtype}. {mend}."
            )
        return self._assemble(
            shape, dtype, blocks, self.offset * old // new, self._order, self._trailing_padding * old // new
        )

    def __getitem__(self, key: Any) -> Layout:
        """A view by integers, slices, `...` and `None`. It never gains padding; what would is refused."""
        shape, dims, shift, parents = slicing.select(self.shape, self.written_blocks, key)
        offset = self.offset + shift if self.span else self.offset
        order = self._order_among(parents)
        return self._assemble(checks.checked_shape(shape), self.dtype, dims, offset, order, fill=self._fill)

    def rebased(self) -> Layout:
        """The normal form at the least offset: what is left when the way it was written and its place are forgotten.

        A 4-bit layout keeps the half of the byte at which it starts.
        """
        if self._is_rebased:
            return self
        spare, dims = self.lowest % 2 if self.dtype.bits < 8 and self.span else 0, self.dim_blocks
        if not all(dims):
            dims = tuple([dim or (Block(size, 0),) for size, dim in zip(self.shape, dims, strict=True)])
        if self._spelling == (dims, None, 0, 0) and self.lowest == spare:
            return self
        return self._assemble(self.shape, self.dtype, dims, spare - self._reach[0])

    def packed(self, dtype: object = None) -> Layout:
        """The packed layout with these blocks in this order: no holes, offset or tail, and every stride positive."""
        dims, stride = [list(dim) for dim in self.written_blocks], 1
        for dim, level, size, _ in reversed(self._storage_order):
            dims[dim][level] = Block(size, stride)
            stride *= max(size, 1)
        element = self.dtype if dtype is None else as_dtype(dtype)
        fill = self._fill if element is self.dtype else 0
        return self._assemble(self.shape, element, [tuple(dim) for dim in dims], 0, self._order, fill=fill)

    def _in_nibbles(self) -> Layout:
        """An array of a 4-bit type takes a byte for each element. This is that array as every other half of a byte."""
        if self.dtype is self.dtype.stored_as_bits:
            return self
        return self._strided(self.shape, self.dtype.stored_as_bits, [2 * stride for stride in self.strides or ()])

    def _coincides(self, other: Layout) -> bool:
        """Whether, from one address, every index is in the same place in both."""
        return (self.dim_blocks, self.offset, self.dtype.bits) == (other.dim_blocks, other.offset, other.dtype.bits)

    def _order_among(self, parents: Sequence[int | None]) -> list[int] | None:
        if self._order is None or None in parents:
            return None
        return [parents.index(dim) for dim in self._order if dim in parents]

    # A value

    def __str__(self) -> str:
        format = None if self._trailing_padding or self._fill else self.tag
        if format is None:
            format = spell_out(self.shape, self.written_blocks, self._trailing_padding, self._fill)
        return str(LayoutText(self.dtype.name, self.shape, format, self.offset if self.lowest else None))

    def __repr__(self) -> str:
        return f"Layout.parse({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        return (
            self.dim_blocks == other.dim_blocks
            and self.shape == other.shape
            and self.dtype is other.dtype
            and self.offset == other.offset
        )

    @property
    def _spelling(self) -> tuple[object, ...]:
        """The fields in which equal layouts may differ. The key of a cached call must include them."""
        return self.written_blocks, self._order, self._trailing_padding, self._fill

    @lazy
    def _hash(self) -> int:
        return hash((self.shape, self.dtype.name, self.offset, self.dim_blocks))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        dims = [[tuple(block) for block in dim] for dim in self.written_blocks]
        return reduced(
            "layout", self.shape, self.dtype.name, dims, self.offset, self._order, self._trailing_padding, self._fill
        )

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A Layout cannot be changed. Make a new one with another {name}.")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)


@restores("layout")
def _restore(shape: Sequence[int], dtype: str, dims: Any, *others: Any) -> Layout:
    return Layout._assemble(shape, as_dtype(dtype), checks.given_blocks(dims), *others)


def _too_large(dtype: DType, shape: Sequence[int]) -> LayoutError:
    return LayoutError(f"The layout of {dtype}{list(shape)} reaches past 2**63 bytes, more than can be addressed.")


def _by_stride(dims: Sequence[Dim]) -> tuple[tuple[int, int, int], ...]:
    listed = [(axis, size, stride) for axis, dim in enumerate(dims) for size, stride in dim]
    return tuple(sorted(listed, key=lambda block: (abs(block[2]), block[1], block[0])))


def _is_dense(blocks: Iterable[tuple[int, int]]) -> bool:
    """Whether each block of more than one step, fastest first, steps exactly over those before it."""
    covered = 1
    for size, stride in blocks:
        if stride != covered and size > 1:
            return False
        covered *= size
    return True
