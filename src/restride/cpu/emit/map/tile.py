"""The code for one tile: load it, transpose it if needed, convert it, fill its padding, and store it.

Every vector here comes with the list of the tile's elements that its lanes hold. Loads, conversions and stores work
from these lists, so they do not need to know which strategy chose the tile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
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
Reader = Callable[[Elements], Value]  # returns a vector that holds the given elements


def elements_of(tile: Tile) -> list[Element]:
    """List a tile's elements in the destination's order."""
    return [Element(row, col, d) for col in range(tile.cols) for row in range(tile.rows) for d in range(tile.depth)]


def real_elements(kernel: TileKernel) -> list[Element]:
    """List the elements of a kernel's tile that are not padding, in the destination's order."""
    return [element for element in elements_of(kernel.tile) if _is_real(element, kernel)]


def _is_real(element: Element, kernel: TileKernel) -> bool:
    return element.row not in kernel.padding.rows and element.depth < kernel.tile.depth - kernel.padding.depth


def emit_tile(f: Function, kernel: TileKernel, tile_operands: Sequence[TileOperand], convert: TileEvaluator) -> None:
    operands: Sequence[TileAccessor] = tile_operands
    fill = convert.fill
    convert.begin_tile(operands)
    if kernel.tile.packed:
        kernel, operands = as_bytes(kernel, tile_operands)
        fill = (fill & 15) | (fill << 4)
    mapping = kernel.map

    def load(elements: Elements) -> Value:
        raw = operands[SRC].fetch(elements)
        return convert(raw, elements, operands) if mapping.converts_first else raw

    transposes = kernel.tile.panel is not None or kernel.tile.permutes
    read = _transposing_reader(f, kernel, operands, load) if transposes else load
    for elements in _store_vectors(f, kernel):
        sourced = [element if mapping.src and _is_real(element, kernel) else None for element in elements]
        values = None
        if any(sourced):
            values = read(sourced)
            if not mapping.converts_first:
                values = convert(values, sourced, operands)
        operands[DST].store(elements, _filled(values, sourced, fill))


def _elements_per_register(f: Function, kernel: TileKernel) -> int:
    """Return how many elements a register takes. In a permuted tile it takes whole cells, a power of two of them."""
    lanes = max(1, f.target.vector_bytes // kernel.map.transposed_type.itemsize)
    depth = kernel.tile.depth
    return floor_pow2(lanes // depth) * depth if kernel.tile.permutes else lanes


def _store_vectors(f: Function, kernel: TileKernel) -> list[Sequence[Element]]:
    """Divide a tile into the vectors that are converted and stored together.

    An unrolled tile is one long vector. Any other tile is divided into vectors of at most a register. Short runs of
    the destination share a register if they have to be converted or packed.
    """
    elements = elements_of(kernel.tile)
    if kernel.tile.unrolled:
        return [elements]
    access = kernel.accesses[DST]
    per_register = _elements_per_register(f, kernel)
    run = access.run_length(kernel.tile)
    runs_together = max(1, per_register // run) if kernel.map.converts or access.paired else 1
    return [vector for runs in _chunks(elements, runs_together * run) for vector in _chunks(runs, per_register)]


def _transposing_reader(f: Function, kernel: TileKernel, operands: Sequence[TileAccessor], load: Reader) -> Reader:
    """Return a reader that loads the tile in the source's order and rearranges it in registers."""
    if kernel.tile.permutes:
        registers = _permuted_registers(f, kernel, operands[SRC], load)
    else:
        registers = _transposed_registers(f, kernel, load)
    parts = lanes_per_element(kernel.map.transposed_type)
    emitted: dict[Element | None, tuple[Value, int]] = {}  # each element's register and first lane

    def source_of(element: Element | None, part: int) -> Source:
        if element is None:
            return None
        while element not in emitted:  # Registers are emitted as late as possible, so that few are live at once.
            contents, register = next(registers)
            emitted.update({content: (register, k * parts) for k, content in enumerate(contents)})
        register, lane = emitted[element]
        return register, lane + part

    return lambda elements: picked([source_of(element, part) for element in elements for part in range(parts)])


def _permuted_registers(
    f: Function, kernel: TileKernel, src: TileAccessor, load: Reader
) -> Iterator[tuple[Elements, Value]]:
    """Load the whole tile, and return its registers in the destination's order, each with its elements."""
    cells = _elements_per_register(f, kernel) // kernel.tile.depth
    per_register = cells * (kernel.tile.depth - kernel.padding.depth)
    wanted = real_elements(kernel)
    loads = [padded(elements) for elements in _load_vectors(src, wanted, per_register)]
    return permuted([(elements, load(elements)) for elements in loads], _chunks(wanted, per_register))


def _load_vectors(src: TileAccessor, elements: Sequence[Element], per_register: int) -> list[Sequence[Element]]:
    """Divide elements into registers, in the source's order. Pieces share a register only if they fill it exactly."""
    in_order = sorted(elements, key=src.load_order)
    pieces = [list(piece) for _, piece in groupby(in_order, lambda element: src.load_order(element)[:2])]
    if per_register % len(pieces[0]) == 0:
        return _chunks(in_order, per_register)
    return [vector for piece in pieces for vector in _chunks(piece, per_register)]


def _transposed_registers(f: Function, kernel: TileKernel, load: Reader) -> Iterator[tuple[Elements, Value]]:
    """Load and transpose the tile's panels, and yield each resulting register with its elements.

    A panel occupies one subvector of several registers, so wide registers transpose several panels side by side.
    """
    tile = kernel.tile
    assert tile.panel is not None
    height, width = tile.panel
    cell_bytes = tile.depth * kernel.map.transposed_type.itemsize
    corners = [(row, col) for col in range(0, tile.cols, width) for row in range(0, tile.rows, height)]

    def element_at(row: int, col: int, depth: int) -> Element | None:
        return Element(row, col, depth) if col < tile.cols and row not in kernel.padding.rows else None

    def register_contents(panels: Sequence[tuple[int, int]], order: Sequence[tuple[int, int]]) -> list[Elements]:
        """List each register's elements, if every panel's cells are laid out in this order."""
        return [
            [
                element_at(top + row, left + col, depth)
                for top, left in panels
                for row, col in cells
                for depth in range(tile.depth)
            ]
            for cells in _chunks(order, SUBVECTOR // cell_bytes)
        ]

    row_major = [(row, col) for row in range(height) for col in range(width)]
    column_major = [(row, col) for col in range(width) for row in range(height)]
    for panels in _chunks(corners, f.target.vector_bytes // SUBVECTOR):
        registers = [load(elements) for elements in register_contents(panels, row_major)]
        registers = transposed(registers, height, width, 8 * cell_bytes)
        yield from zip(register_contents(panels, column_major), registers, strict=True)


def _filled(values: Value | None, elements: Elements, fill: Value) -> Value:
    """Return the values, with the fill in the lanes that hold no element."""
    sources: list[Source] = []
    for k, element in enumerate(elements):
        for part in range(fill.lanes):
            sources.append((fill, part) if values is None or element is None else (values, k * fill.lanes + part))
    return picked(sources)


def _chunks(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
