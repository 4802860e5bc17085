"""Tools for testing kernels: the same values in awkward layouts, and Hypothesis strategies for layouts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from restride import arrays
from restride.arrays import Array, torch_tensors
from restride.blocks import ceil_div
from restride.dtypes import DTYPES
from restride.layout import Layout

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__all__ = ["Variant", "layout_pairs", "layouts", "variants"]

_MARGIN = 4096  # The bytes of poison on either side of an array.
_POISON = 0xFF  # This byte gives NaN in every float type that has one, and -1 or the maximum in an integer.


class Variant:
    """A copy of some values in an awkward layout.

    `array` holds the values, in a buffer whose remaining bytes are poison. `name` says what is awkward about it.
    """

    def __init__(self, name: str, x: Any, strides: Sequence[int], shift: int = 0) -> None:
        values, dtype = arrays.as_numpy(x.detach().cpu() if torch_tensors.is_tensor(x) else x)
        itemsize = values.itemsize
        layout = Layout(values.shape, strides=strides, dtype=dtype.stored_as_bytes)
        memory = arrays.aligned((layout.nbytes + 2 * _MARGIN,))
        memory[:] = _POISON
        start = _MARGIN + shift + layout.offset * itemsize
        byte_strides = [stride * itemsize for stride in strides]
        self.name = name
        self.array: Any = np.ndarray(values.shape, values.dtype, memory, start, byte_strides)
        self.array[...] = values
        self._memory = memory
        self._start = start
        self._itemsize = itemsize
        self._outside = np.ones(len(memory), bool)  # True for each byte that belongs to no element.
        np.ndarray((*values.shape, itemsize), bool, self._outside, start, (*byte_strides, 1))[...] = False
        if torch_tensors.is_tensor(x):
            self._memory = torch_tensors.TORCH.typed(memory, DTYPES["u8"], memory.shape).to(x.device)
            slots = self._memory.view(x.dtype)
            self.array = slots.as_strided(values.shape, strides, start // itemsize)

    def stray_writes(self) -> list[int]:
        """Return the slots outside the array that have changed, as offsets from index 0. The list should be empty."""
        memory: Array = self._memory if isinstance(self._memory, np.ndarray) else self._memory.cpu().numpy()
        changed = np.flatnonzero(self._outside & (memory != _POISON))
        return [int(slot) for slot in np.unique((changed - self._start) // self._itemsize)]

    def __repr__(self) -> str:
        return f"<Variant {self.name}>"


def variants(x: Any) -> Iterator[Variant]:
    """Yield copies of a NumPy array or a torch tensor in awkward layouts, in the same library and on the same device.

    Each variant has a `name`, the `array`, and `stray_writes()`. The memory around the elements holds NaN or -1, so a
    stray read shows in the result. `stray_writes()` finds where any other value was written there.

    >>> for variant in variants(np.arange(6.0).reshape(2, 3)):
    ...     variant.array *= 2
    ...     assert variant.array.tolist() == [[0, 2, 4], [6, 8, 10]] and not variant.stray_writes()
    """
    is_torch = torch_tensors.is_tensor(x)
    shape = tuple(x.shape if is_torch else arrays.as_numpy(x)[0].shape)
    itemsize = x.element_size() if is_torch else arrays.as_numpy(x)[0].itemsize
    dims = list(range(len(shape)))
    row_major = _strides(shape, dims)
    odd_strides = [7919 if size == 1 else stride for size, stride in zip(shape, row_major, strict=True)]
    cases = [  # Each has a name, strides in elements, and a misalignment in bytes.
        ("contiguous", row_major, 0),
        ("column-major", _strides(shape, dims[::-1]), 0),
        ("second dim last", _strides(shape, [*dims[:1], *dims[2:], *dims[1:2]]), 0),
        ("last two dims swapped", _strides(shape, [*dims[:-2], *dims[-2:][::-1]]), 0),
        ("gaps between elements", [2 * stride for stride in row_major], 0),
        ("gaps between rows", _strides([size + 3 for size in shape], dims), 0),
        ("permuted, with gaps", [3 * stride for stride in _strides([size + 1 for size in shape], dims[::-1])], 0),
        ("odd strides on size-1 dims", odd_strides, 0),
        ("misaligned by an element", row_major, itemsize),
    ]
    if not is_torch:  # torch has neither negative strides nor elements at unaligned addresses.
        cases += [
            ("misaligned by a byte", row_major, 1),
            ("reversed", [-stride for stride in row_major], 0),
            ("last dim reversed", [*row_major[:-1], *[-stride for stride in row_major[-1:]]], 0),
        ]
    seen = set()
    for name, strides, shift in cases:
        key = (*strides, shift)
        if key not in seen:
            seen.add(key)
            yield Variant(name, x, strides, shift)


def _strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """Return the dense strides that put the dimensions in `order`, slowest first."""
    return [math.prod(max(1, shape[inner]) for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape))]


def layouts(
    shape: Any = None, dtype: Any = "f32", *, blocked: bool = True, source: bool = False
) -> SearchStrategy[Layout]:
    """Return a Hypothesis strategy for layouts, which shrinks towards row-major.

    The dimensions come in any order and may be reversed, and there may be gaps and an offset. `shape` and `dtype` are
    values or strategies. With `blocked`, dimensions may be in blocks, and so padded. Without it, every layout has
    `strides`. A `source` may also be broadcast.
    """
    from hypothesis import strategies as st

    inner_block_sizes = st.lists(st.sampled_from([2, 4, 3, 8, 16]), max_size=2 if blocked else 0)
    stride_kinds = ["dense"] * 5 + ["gap", "reversed"]
    if source:
        stride_kinds.append("broadcast")

    def draw_layout(draw: st.DrawFn) -> Layout:
        sizes = draw(_shapes(shape))
        block_sizes = []  # For each dimension, lowest digit first.
        padding_budget = 64  # The factor by which padding may still multiply the size.
        for size in sizes:
            inner = draw(inner_block_sizes)
            if math.prod(inner) > padding_budget:
                inner = []
            padding_budget //= math.prod(inner)
            block_sizes.append([*inner, ceil_div(size, math.prod(inner))])

        blocks = [[(size, 0) for size in dim_sizes] for dim_sizes in block_sizes]
        row_major = [(dim, level) for dim in range(len(sizes)) for level in reversed(range(len(block_sizes[dim])))]
        stride = 1
        for dim, level in reversed(draw(st.permutations(row_major))):
            kind = draw(st.sampled_from(stride_kinds))
            if kind == "broadcast":
                continue
            if kind == "gap":
                stride += 1
            size = block_sizes[dim][level]
            blocks[dim][level] = (size, -stride if kind == "reversed" else stride)
            stride *= max(1, size)

        element_type = draw(_strategy(dtype))
        least_offset = Layout(sizes, blocks=blocks, dtype=element_type).offset
        return Layout(sizes, blocks=blocks, dtype=element_type, offset=least_offset + draw(st.integers(0, 3)))

    return st.composite(draw_layout)()


def layout_pairs(
    shape: Any = None, dtype: Any = "f32", *, blocked: bool = True
) -> SearchStrategy[tuple[Layout, Layout]]:
    """Return a Hypothesis strategy for a source and a destination layout of one shape. Each draws its own `dtype`."""
    from hypothesis import strategies as st

    return _shapes(shape).flatmap(
        lambda sizes: st.tuples(
            layouts(sizes, dtype, blocked=blocked, source=True), layouts(sizes, dtype, blocked=blocked)
        )
    )


def _shapes(shape: Any) -> SearchStrategy[Any]:
    from hypothesis import strategies as st

    sizes = st.sampled_from([1, 2, 3, 5, 7, 8, 9, 16, 17, 33, 0])  # These lie on either side of vector widths.
    small = st.lists(sizes, max_size=4).map(tuple).filter(lambda drawn: math.prod(drawn) <= 5000)
    return small if shape is None else _strategy(shape)


def _strategy(value: Any) -> SearchStrategy[Any]:
    from hypothesis import strategies as st

    return value if isinstance(value, st.SearchStrategy) else st.just(value)
