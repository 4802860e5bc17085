"""A family of kernels as the run-time scheduler reads it. Members are compiled when they are first chosen."""

from __future__ import annotations

import numpy as np

from restride.cpu import compiler
from restride.cpu.abi import ANY_STEP, FamilyHeader, MemberRecord
from restride.cpu.plan.kernels import MapFamily, TileKernel
from restride.cpu.plan.map.families import members_of
from restride.cpu.target import host

_records: dict[MapFamily, np.ndarray[tuple[int], np.dtype[np.int64]]] = {}  # Templates hold their addresses for good.
_by_address: dict[int, MapFamily] = {}


def words_of(family: MapFamily) -> list[int]:
    """Return the family's record, with 0 for the address of every kernel."""
    members = members_of(family)
    mapping = family.map
    staged_bytes = mapping.dst.itemsize if mapping.needs_staging else 0
    words = list(FamilyHeader(len(members), len(mapping.operands), staged_bytes))
    for _, tile, steps, row_goal, col_goal, is_bulk in members:
        words += MemberRecord(0, 0, tile.rows, tile.cols, row_goal, col_goal, is_bulk)
        for side in zip(*steps, strict=True):
            words += [ANY_STEP if step is None else step for step in side]
    return words


def address_of(family: MapFamily) -> int:
    if family not in _records:
        record = _records.setdefault(family, np.array(words_of(family), np.int64))
        _by_address[record.ctypes.data] = family
    return int(_records[family].ctypes.data)


def kernel_of(family: MapFamily, choice: int) -> TileKernel:
    """Return the kernel that the scheduler has chosen. See `abi.Nest`."""
    member, one_cache_block = divmod(choice, 2)
    return members_of(family)[member].kernel(family, one_cache_block=bool(one_cache_block))


def strategy_of(family: MapFamily, choice: int) -> str:
    return members_of(family)[choice // 2].strategy


def position_of(family: MapFamily, choice: int) -> int:
    """Return where the address of a chosen kernel goes in the family's record."""
    member, one_cache_block = divmod(choice, 2)
    member_words = len(MemberRecord._fields) + 2 * len(family.map.operands)
    return len(FamilyHeader._fields) + member * member_words + one_cache_block


def link(address: int, choice: int) -> None:
    """Compile a kernel that the scheduler has chosen from the family at this address, and found missing."""
    family = _by_address[address]
    _records[family][position_of(family, choice)] = compiler.address_of(kernel_of(family, choice), host())
