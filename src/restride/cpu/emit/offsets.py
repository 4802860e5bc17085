"""The built-in function `look_up(rule, indices, table)`, which fills the table that `cpu.offsets` explains.

It gives -1, or the position of an index that is not allowed, and then leaves that index in its place in the table.
"""

from __future__ import annotations

from restride.cpu.abi import Lookup
from restride.cpu.emit.function import Pointer
from restride.cpu.emit.python import Builtin
from restride.cpu.emit.values import I8, PTR, Value, integer

_SCATTER = 0x9E37_79B9_7F4A_7C15 - (1 << 64)  # the high bits of a product with this are a good hash


def emit_look_up(f: Builtin) -> None:
    rule, address = f.argument(0).words().record(Lookup), f.argument(1)[0].integer()
    with f.when(f.argument(1).lacks(address + rule.low, address + rule.end)):
        f.give(0)
    indices, table = Pointer(address.cast("inttoptr", PTR), I8), Pointer(f.argument(2).integer().cast("inttoptr", PTR))
    seen, slots = table + rule.length * 2, f.constant(1) << rule.seen_bits
    with f.loop(0, slots) as slot:
        seen[slot] = -1
    dst_blocks = f.argument(0).words() + len(Lookup._fields)
    with f.loop(0, rule.length) as k:
        table[k * 2] = given = _index_at(f, indices + k * rule.stride, rule)
        with f.when((given < rule.least) | (given >= rule.size)):
            f.give(k)
        index, puts = (given < 0).select(given + rule.size, given), rule.puts.differs(0)
        with f.when(puts):
            probe = f.variable(index * _SCATTER >> 64 - rule.seen_bits)
            with f.forever() as leave_if:
                leave_if(seen[probe.value] < 0)
                with f.when(seen[probe.value].equals(index)):
                    f.give(k)
                probe.value = probe.value + 1 & slots - 1
            seen[probe.value] = index
        table[k * 2] = _offset(f, dst_blocks, rule.dst_words, puts.select(index, k))
        table[k * 2 + 1] = _offset(f, dst_blocks + rule.dst_words, rule.src_words, puts.select(k, index))
    f.give(-1)


def _index_at(f: Builtin, at: Pointer, rule: Lookup[Value]) -> Value:
    index = f.variable(0)
    for bits in (8, 16, 32, 64):
        with f.when(rule.bits.equals(bits)):
            raw = at.to(integer(bits))[0]
            index.value = rule.signed.differs(0).select(raw.resized(64, signed=True), raw.resized(64))
    return index.value


def _offset(f: Builtin, blocks: Pointer, words: Value, index: Value) -> Value:
    rest, offset = f.variable(index), f.variable(0)
    with f.loop(0, words - 2, 2) as at:
        offset.value += rest.value % blocks[at] * blocks[at + 1]
        rest.value //= blocks[at]
    return offset.value + rest.value * blocks[words - 1]
