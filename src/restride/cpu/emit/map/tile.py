"""One tile: load it, transpose it if its strategy asks, convert it before or after that, fill its padding, store it.

Every vector here is paired with the list of the tile's elements that it holds. Loads, scales and stores work from
such lists, so none of them needs to know the tile's kind.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby
from typing import TypeVar

from restride.cpu.emit.cursors import lanes_per_element
from restride.cpu.emit.function import Function
from restride.cpu.emit.map.evaluator import TileEvaluator
from restride.cpu.emit.map.operands import Element, Elements, TileAccessor, TileOperand
from restride.cpu.emit.map.packed import as_bytes
from restride.cpu.emit.shuffles import Source, padded, permuted, picked, transposed
from restride.cpu.emit.values import Value
from restride.cpu.plan.kernels import Tile, TileKernel
from restride.cpu.plan.machine import SUBVECTOR
from restride.cpu.plan.map.tilings import floor_pow2
from restride.nests.loops import DST, SRC

Item = TypeVar("Item")


def elements_of(tile: Tile) -> list[Element]:
    """In the destination's order."""
    return [Element(row, col, d) for col in range(tile.cols) for row in range(tile.rows) for d in range(tile.depth)]


def is_real(element: Element, kernel: TileKernel) -> bool:
    return element.row not in kernel.padding.rows and element.depth < kernel.tile.depth - kernel.padding.depth


def emit_tile(f: Function, kernel: TileKernel, given: Sequence[TileOperand], convert: TileEvaluator) -> None:
    operands: Sequence[TileAccessor] = given
    fill = convert.fill
    convert.begin_tile(operands)
    if kernel.tile.packed:
        kernel, operands, fill = *as_bytes(kernel, given), fill & 15 | fill << 4
    mapping = kernel.map

    def read(elements: Elements) -> Value:
        raw = operands[SRC].fetch(elements)
        return convert(raw, elements, operands) if mapping.converts_first else raw

    fetch = _through_registers(f, kernel, operands, read) if kernel.tile.panel or kernel.tile.permutes else read
    for elements in _stored_together(f, kernel):
        real = [element if mapping.src and is_real(element, kernel) else None for element in elements]
        values = None
        if any(real):
            values = fetch(real) if mapping.converts_first else convert(fetch(real), real, operands)
        operands[DST].store(elements, _filled(values, real, fill))


def _per_vector(f: Function, kernel: TileKernel) -> int:
    """Elements in a register. Those of a permuted tile are a power of two of whole places."""
    lanes, depth = max(1, f.target.vector_bytes // kernel.map.transposed_type.itemsize), kernel.tile.depth
    return floor_pow2(lanes // depth) * depth if kernel.tile.permutes else lanes


def _stored_together(f: Function, kernel: TileKernel) -> list[Sequence[Element]]:
    """An unrolled tile whole, and any other tile in pieces of at most a register, which short runs share."""
    if kernel.tile.unrolled:
        return [elements_of(kernel.tile)]
    access, per_vector = kernel.accesses[DST], _per_vector(f, kernel)
    run = access.run_length(kernel.tile)
    together = max(run, per_vector // run * run) if kernel.map.converts or access.paired else run
    return [piece for whole in _chunks(elements_of(kernel.tile), together) for piece in _chunks(whole, per_vector)]


def _through_registers(
    f: Function, kernel: TileKernel, operands: Sequence[TileAccessor], read: Callable[[Elements], Value]
) -> Callable[[Elements], Value]:
    """What gives any elements of the tile, once it has been read in the source's order and rearranged."""
    tile, parts = kernel.tile, lanes_per_element(kernel.map.transposed_type)
    registers, held = _transposed_registers(f, kernel, read), dict[Element | None, tuple[Value, int]]()
    if tile.permutes:
        read_in_one = _per_vector(f, kernel) // tile.depth * (tile.depth - kernel.padding.depth)
        wanted = [element for element in elements_of(tile) if is_real(element, kernel)]
        loads = _loads(operands[SRC], wanted, read_in_one)
        registers = permuted([(each, read(each)) for each in map(padded, loads)], _chunks(wanted, read_in_one))

    def source(element: Element, part: int) -> Source:
        while element not in held:  # as late as possible, so that few registers are live
            elements, register = next(registers)
            held.update({each: (register, lane * parts) for lane, each in enumerate(elements)})
        register, lane = held[element]
        return register, lane + part

    return lambda elements: picked([each and source(each, part) for each in elements for part in range(parts)])


def _loads(src: TileAccessor, elements: Sequence[Element], most: int) -> list[Sequence[Element]]:
    """The elements in the source's order, a register at a time. Pieces share one only if they fill it exactly."""
    pieces = [[*piece] for _, piece in groupby(sorted(elements, key=src.order), lambda each: src.order(each)[:2])]
    if most % len(pieces[0]) == 0:
        pieces = [[*chain(*pieces)]]
    return [load for piece in pieces for load in _chunks(piece, most)]


def _filled(values: Value | None, real: Elements, fill: Value) -> Value:
    """The values, with the fill wherever there is no element."""
    lanes = range(len(real) * fill.lanes)
    return picked(
        [(values, k) if values is not None and real[k // fill.lanes] else (fill, k % fill.lanes) for k in lanes]
    )


def _transposed_registers(
    f: Function, kernel: TileKernel, read: Callable[[Elements], Value]
) -> Iterator[tuple[Elements, Value]]:
    """The tile's panels, as many side by side as a register has groups, transposed."""
    tile = kernel.tile
    assert tile.panel is not None
    height, width = tile.panel
    cell_bytes = tile.depth * kernel.map.transposed_type.itemsize
    corners = [(row, col) for col in range(0, tile.cols, width) for row in range(0, tile.rows, height)]

    def dealt(panels: Sequence[tuple[int, int]], order: Sequence[tuple[int, int]]) -> list[Elements]:
        """Each register's elements, when every panel's places are spread in `order` over its own group."""
        return [
            [
                Element(top + row, left + col, depth)
                if left + col < tile.cols and top + row not in kernel.padding.rows
                else None
                for top, left in panels
                for row, col in subvector
                for depth in range(tile.depth)
            ]
            for subvector in _chunks(order, SUBVECTOR // cell_bytes)
        ]

    by_rows = [(row, col) for row in range(height) for col in range(width)]
    by_cols = [(row, col) for col in range(width) for row in range(height)]
    for panels in _chunks(corners, f.target.vector_bytes // SUBVECTOR):
        registers = [read(elements) for elements in dealt(panels, by_rows)]
        yield from zip(dealt(panels, by_cols), transposed(registers, height, width, 8 * cell_bytes), strict=True)


def _chunks(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
