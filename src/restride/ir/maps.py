"""Element-wise maps: a pass with no groups, in the canonical form on which its kernels are specialised.

Operands are renamed by their roles, so that all passes that compute the same expression share kernels:

>>> from restride.ir.expr import F32, cast
>>> value = cast(load("weights", F32) / load("steps", F32), DTYPES["s8"])
>>> quantise, names = Map.of(value)
>>> quantise.operands, names
(('dst', 'src', 'arg0'), ('weights', 'steps'))
>>> quantise.transposed_type  # Narrowed first, four times as many elements fit in the registers that are transposed.
s8
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from restride.dtypes import DTYPES, DType
from restride.ir.expr import Expr, Scope, load, substitute, walk
from restride.ir.passes import Operand, Pass


class Map(NamedTuple):
    """What is written to each slot of a destination.

    With a source, elements get `value`, or the source's bits if that is None, and padding gets the fill. With no
    source, every slot gets `value`, or the fill if that is None.
    """

    src: DType | None
    dst: DType
    value: Expr | None = None
    fill: int | None = None  # the bits of the fill, unless they are the call's own
    others: tuple[tuple[str, DType], ...] = ()  # the inputs after the source. "old" is the destination itself.
    accumulates: bool = False  # whether an input is the destination, so that no element may be computed twice

    @staticmethod
    @functools.cache
    def of(value: Expr, fill: int | None = None, old: str | None = None) -> tuple[Map, tuple[str, ...]]:
        """Return the map that stores `value`, and the names that its inputs had. `old` names a load of the output."""
        loads = [node for node in walk([value]) if node.op == "load"]
        if not loads:
            return Map(None, value.dtype, value, fill), ()
        loads.sort(key=lambda node: (node.attribute == old, node.scope is not Scope.ELEMENT))
        source, *others = loads
        names = tuple([node.attribute for node in loads])
        is_repacking = value.operands == (source,) and value.op == "cast"
        if value is source or (is_repacking and value.dtype.stored_as_bits is source.dtype.stored_as_bits):
            return Map.copy(source.dtype, value.dtype, fill), names
        roles = ["old" if node.attribute == old else f"arg{k}" for k, node in enumerate(others)]
        renamed = {node: load(role, node.dtype) for node, role in zip(loads, ["src", *roles], strict=True)}
        typed_roles = tuple(zip(roles, [node.dtype for node in others], strict=True))
        return Map(source.dtype, value.dtype, substitute(value, renamed), fill, typed_roles, old in names), names

    @staticmethod
    def copy(src: DType | None, dst: DType, fill: int | None = None) -> Map:
        """Return a copy of bits. All types of one width are copied alike, so they share kernels."""
        return Map(src and _unsigned(src), _unsigned(dst), None, fill)

    @staticmethod
    def filling(dst: DType, fill: int | None) -> Map:
        return Map.copy(None, dst, fill)

    def __str__(self) -> str:
        return f"{self.src} to {self.dst}" if self.converts else f"{self.dst.bits}-bit"

    @property
    def converts(self) -> bool:
        return self.src is not None and self.value is not None

    @property
    def is_plain_cast(self) -> bool:
        return self.value is not None and self.value.op == "cast" and [x.op for x in self.value.operands] == ["load"]

    @property
    def copies_nibbles(self) -> bool:
        """Whether both sides hold two elements in a byte, and their bits are only moved."""
        return self.dst.bits < 8 and self.src is self.dst and self.value is None

    @property
    def has_arguments(self) -> bool:
        """Whether it loads arrays besides the source and the destination, such as scales."""
        return any(name != "old" for name, _ in self.others)

    @property
    def operands(self) -> tuple[str, ...]:
        """The operands' roles, in the order of a loop's strides."""
        return ("dst",) if self.src is None else ("dst", "src", *[name for name, _ in self.others])

    def type_of(self, role: str) -> DType:
        if role == "src":
            return self.src or self.dst
        return self.dst if role == "dst" else dict(self.others)[role]

    @property
    def converts_first(self) -> bool:
        """Whether to convert before transposing, which is cheaper in the narrower type.

        The old value of the destination is in the destination's order, so a map that reads it converts afterwards.
        """
        return self.src is not None and self.dst.itemsize < self.src.itemsize and not self.accumulates

    @property
    def transposed_type(self) -> DType:
        """The type that elements have while they are transposed."""
        return self.dst if self.converts_first else self.src or self.dst

    @property
    def needs_staging(self) -> bool:
        """Whether tiles may need a buffer: if they overlap they would add twice, and they write only whole bytes."""
        return self.accumulates or self.dst.bits < 8


def map_of(mapped: Pass, output: str) -> tuple[Map, list[Operand]]:
    """Return the map of one of a pass's stores, and the pass's operands in the order of the map's."""
    dst = mapped.operands[output]
    mapping, names = Map.of(mapped.stores[output], mapped.fills.get(output), mapped.loaded_output)
    return mapping, [dst, *[mapped.operands[name] for name in names]]


def _unsigned(dtype: DType) -> DType:
    return DTYPES.get(f"u{dtype.bits}", dtype)
