"""Ways to see a tile as a Triton tensor, and how values pass from one to another.

Triton moves 16 bytes at a time only where it can tell that one axis is contiguous. So an operand is loaded or stored
as `[others, run]`, whose last axis is all the loops along which it is dense. Arithmetic sees an axis for each loop, so
that scales broadcast and rows reduce. Take a tile of 16 channels x 64 pixels, from planes to blocks:

    load      [16, 64]      the run is the pixels
    compute   [64, 16]      by a permutation
    store     [1, 1024]     by a reshape: the run is both loops

The loops of an exact tile cannot each have an axis, so its values are gathered from one side's view to the other's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from restride.blocks import Block, normalized
from restride.gpu.emit.values import Source, Value
from restride.gpu.plan.grids import ceil_pow2, fastest_first
from restride.nests.loops import Loop, run_of, volume


class View(NamedTuple):
    axes: tuple[tuple[Loop, ...], ...]  # slowest first. One flat index walks each, with its first loop the fastest.

    @staticmethod
    def by_loops(loops: Sequence[Loop], track: int) -> View:
        return View(tuple([(loop,) for loop in _in_order(loops, track)[::-1]]) or ((),))

    @staticmethod
    def by_run(loops: Sequence[Loop], track: int) -> View:
        loops = _in_order(loops, track)
        run = run_of(loops, track) or loops
        return View((tuple([loop for loop in loops if loop not in run]), tuple(run)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([ceil_pow2(volume(axis)) for axis in self.axes])

    @property
    def loops(self) -> list[Loop]:
        """Slowest first."""
        return [loop for axis in self.axes for loop in axis[::-1]]

    def only(self, keeps: Callable[[Loop], bool]) -> View:
        return View(tuple([tuple(filter(keeps, axis)) for axis in self.axes]))

    def indices(self, source: Source, bits: int = 32) -> Iterator[tuple[tuple[Loop, ...], Value]]:
        """Each axis that has any loops, with its flat index."""
        for k, (axis, size) in enumerate(zip(self.axes, self.shape, strict=True)):
            shape = tuple([size if other == k else 1 for other in range(len(self.axes))])
            spread = ", ".join(":" if other == k else "None" for other in range(len(self.axes)))
            text = f"tl.arange(0, {size}){f'.to(tl.int{bits})' * (bits > 32)}[{spread}]"
            if axis:
                yield axis, Value(source, source.named(text, "i"), "int", bits, shape)


def _in_order(loops: Sequence[Loop], track: int) -> list[Loop]:
    return [loops[k] for k in fastest_first(loops, track)]


def digits(index: str, blocks: Iterable[Block], spelt: Callable[[int], str] = str) -> list[str]:
    """The terms that give an offset from a flat index. `spelt` writes a stride.

    >>> digits("i", [Block(4, 1), Block(2, 4), Block(5, 0), Block(3, 100)])
    ['i % 8', 'i // 40 * 100']
    """
    terms, below, merged = [], 1, normalized(blocks)
    for k, (size, stride) in enumerate(merged, 1):
        digit = index + f" // {below}" * (below > 1) + f" % {size}" * (k < len(merged))
        terms += [digit if stride == 1 else f"{digit} * {spelt(stride)}"] if stride else []
        below *= size
    return terms


def exchanged(value: Value, old: View, new: View) -> Value:
    """The same elements in another view of the same loops."""
    if old == new or not value.shape:
        return value
    value = (
        value if value.shape == old.shape else value.computed(f"tl.broadcast_to({value}, {old.shape})", shape=old.shape)
    )
    before, after = old.loops, new.loops
    if any(loop.size != ceil_pow2(loop.size) for loop in before):
        return _gathered(value, old, new)
    if before != after:
        order = tuple(map(before.index, after))
        value = _reshaped(value, tuple([loop.size for loop in before]))
        value = value.computed(f"tl.permute({value}, {order})", shape=tuple([loop.size for loop in after]))
    return _reshaped(value, new.shape)


def _reshaped(value: Value, shape: tuple[int, ...]) -> Value:
    return value if shape == value.shape else value.computed(f"tl.reshape({value}, {shape})", shape=shape)


def _gathered(value: Value, old: View, new: View) -> Value:
    steps = {
        loop: math.prod(old.shape[k + 1 :]) * volume(axis[:place])
        for k, axis in enumerate(old.axes)
        for place, loop in enumerate(axis)
    }
    each = new.indices(value.source)
    terms = [term for axis, index in each for term in digits(str(index), [Block(o.size, steps[o]) for o in axis])]
    size, count = math.prod(old.shape), math.prod(new.shape)
    places = value.source.named(f"tl.reshape(({' + '.join(terms)}) & {size - 1}, ({count},))", "i")
    return _reshaped(value.computed(f"tl.gather({_reshaped(value, (size,))}, {places}, 0)", shape=(count,)), new.shape)
