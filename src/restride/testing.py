"""For people who write kernels: the same values in awkward layouts, and Hypothesis strategies for layouts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from restride import arrays
from restride.arrays import Array, torch_tensors
from restride.dtypes import DTYPES
from restride.layout import Layout

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__all__ = ["Variant", "layout_pairs", "layouts", "variants"]

_MARGIN = 4096  # bytes of poison on either side
_POISON = 0xFF  # NaN in every float type that has one, and -1 or the maximum in an integer


class Variant:
    """`array` has the values, in a buffer whose every other byte is poison. `name` says what is awkward about it."""

    def __init__(self, name: str, x: Any, strides: Sequence[int], shift: int = 0) -> None:
        values, dtype = arrays.as_numpy(x.detach().cpu() if torch_tensors.is_tensor(x) else x)
        size = values.itemsize
        layout = Layout(values.shape, strides=strides, dtype=dtype.stored_as_bytes)
        memory = arrays.aligned((layout.nbytes + 2 * _MARGIN,))
        start, steps = _MARGIN + shift + layout.offset * size, [stride * size for stride in strides]
        memory[:] = _POISON
        self.name, self._start, self._itemsize, self._memory = name, start, size, memory
        self.array: Any = np.ndarray(values.shape, values.dtype, memory, start, steps)
        self.array[...] = values
        self._outside = np.ones(len(memory), bool)
        np.ndarray((*values.shape, size), bool, self._outside, start, (*steps, 1))[...] = False
        if torch_tensors.is_tensor(x):
            self._memory = torch_tensors.TORCH.typed(memory, DTYPES["u8"], memory.shape).to(x.device)
            slots = self._memory.view(x.dtype)
            self.array = slots.as_strided(values.shape, strides, start // size)

    def stray_writes(self) -> list[int]:
        """The slots outside the array that have changed, in elements from the one at index 0. It should be empty."""
        memory: Array = self._memory if isinstance(self._memory, np.ndarray) else self._memory.cpu().numpy()
        changed = np.flatnonzero(self._outside & (memory != _POISON))
        return [int(slot) for slot in np.unique((changed - self._start) // self._itemsize)]

    def __repr__(self) -> str:
        return f"<Variant {self.name}>"


def variants(x: Any) -> Iterator[Variant]:
    """The values of an array or a torch tensor, of its kind and on its device, in each of some awkward layouts.

    Each has a `name`, the `array`, and `stray_writes()`.
    Stray reads show in the result, since they meet NaN or -1. Stray writes of anything else are found later.

    >>> for variant in variants(np.arange(6.0).reshape(2, 3)):
    ...     variant.array *= 2
    ...     assert variant.array.tolist() == [[0, 2, 4], [6, 8, 10]] and not variant.stray_writes()
    """
    is_torch = torch_tensors.is_tensor(x)
    shape = tuple(x.shape if is_torch else arrays.as_numpy(x)[0].shape)
    itemsize = x.element_size() if is_torch else arrays.as_numpy(x)[0].itemsize
    dims, plain = list(range(len(shape))), _strides(shape, range(len(shape)))
    recipes = [
        ("contiguous", plain, 0),
        ("column-major", _strides(shape, dims[::-1]), 0),
        ("second dim last", _strides(shape, [*dims[:1], *dims[2:], *dims[1:2]]), 0),
        ("last two dims swapped", _strides(shape, [*dims[:-2], *dims[-2:][::-1]]), 0),
        ("gaps between elements", [2 * stride for stride in plain], 0),
        ("gaps between rows", _strides([size + 3 for size in shape], dims), 0),
        ("permuted, with gaps", [3 * stride for stride in _strides([size + 1 for size in shape], dims[::-1])], 0),
        ("odd strides on size-1 dims", [7919 if n == 1 else stride for n, stride in zip(shape, plain, strict=True)], 0),
        ("misaligned by an element", plain, itemsize),
    ]
    if not is_torch:  # which has neither negative strides nor elements that straddle
        recipes += [
            ("misaligned by a byte", plain, 1),
            ("reversed", [-stride for stride in plain], 0),
            ("last dim reversed", [*plain[:-1], *[-stride for stride in plain[-1:]]], 0),
        ]
    seen = set()
    for name, strides, shift in recipes:
        if (key := (*strides, shift)) not in seen:
            seen.add(key)
            yield Variant(name, x, strides, shift)


def _strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """`order` is slowest first."""
    return [math.prod(max(1, shape[inner]) for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape))]


def layouts(
    shape: Any = None, dtype: Any = "f32", *, blocked: bool = True, source: bool = False
) -> SearchStrategy[Layout]:
    """A Hypothesis strategy: dims in any order, perhaps reversed, with gaps and an offset. It shrinks to row-major.

    `shape` and `dtype` are values or strategies. With `blocked`, dims may be in blocks and so padded; without it, every
    layout has `strides`. A `source` may also be broadcast.
    """
    from hypothesis import strategies as st

    def drawn(draw: st.DrawFn) -> Layout:
        sizes = draw(_shapes(shape))
        inner = st.lists(st.sampled_from([2, 4, 3, 8, 16]), max_size=2 * blocked)
        digits, budget = [], 64  # by which padding may multiply the size
        for size in sizes:
            blocks = draw(inner)
            blocks, budget = (blocks, budget // math.prod(blocks)) if math.prod(blocks) <= budget else ([], budget)
            digits.append([*blocks, -(-size // math.prod(blocks))])
        order = [(dim, level) for dim, each in enumerate(digits) for level in range(len(each))[::-1]]
        strides, stride = {}, 1
        for dim, level in reversed(draw(st.permutations(order))):
            twist = draw(st.sampled_from(["none"] * 5 + ["gap", "reversed"] + ["broadcast"] * source))
            stride += twist == "gap"
            strides[dim, level] = {"reversed": -stride, "broadcast": 0}.get(twist, stride)
            stride *= 1 if twist == "broadcast" else max(1, digits[dim][level])
        placed = [[(size, strides[dim, level]) for level, size in enumerate(each)] for dim, each in enumerate(digits)]
        element = draw(_strategy(dtype))
        offset = Layout(sizes, blocks=placed, dtype=element).offset + draw(st.integers(0, 3))
        return Layout(sizes, blocks=placed, dtype=element, offset=offset)

    return st.composite(drawn)()


def layout_pairs(
    shape: Any = None, dtype: Any = "f32", *, blocked: bool = True
) -> SearchStrategy[tuple[Layout, Layout]]:
    """A Hypothesis strategy: a source and a destination of one shape. Each draws its own type from `dtype`."""
    from hypothesis import strategies as st

    return _shapes(shape).flatmap(
        lambda sizes: st.tuples(*(layouts(sizes, dtype, blocked=blocked, source=source) for source in (True, False)))
    )


def _shapes(shape: Any) -> SearchStrategy[Any]:
    from hypothesis import strategies as st

    sizes = st.sampled_from([1, 2, 3, 5, 7, 8, 9, 16, 17, 33, 0])  # either side of a vector's width
    small = st.lists(sizes, max_size=4).map(tuple).filter(lambda each: math.prod(each) <= 5000)
    return small if shape is None else _strategy(shape)


def _strategy(value: Any) -> SearchStrategy[Any]:
    from hypothesis import strategies as st

    return value if isinstance(value, st.SearchStrategy) else st.just(value)
