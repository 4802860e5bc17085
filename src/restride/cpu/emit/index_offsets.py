"""The runner's first step for a take or a put: it fills the table that `cpu.index_rules` explains."""

from __future__ import annotations

from restride.cpu.abi import SKIPPED, IndexRule
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.values import I8, Value, integer


def emit_index_offsets(f: Function) -> None:
    """`index_offsets(rule, indices, table)` gives -1, or the position of an index that is not allowed."""
    words, indices, table = Pointer(f.arguments[0]), Pointer(f.arguments[1], I8), Pointer(f.arguments[2])
    rule = words.record(IndexRule)
    for bits in (8, 16, 32, 64):
        with f.when(rule.bits.equals(bits)), f.loop(0, rule.length) as k:
            raw = (indices + k * rule.stride).to(integer(bits))[0]
            given = rule.signed.differs(0).select(raw.resized(64, signed=True), raw.resized(64))
            with f.when((given < rule.least) | (given >= rule.size)):
                f.finish(k)
            table[k * 2] = (given < 0).select(given + rule.wrap, given)
    with f.when(puts := rule.puts.differs(0)):
        _refuse_repeats(f, table, rule.length)
    dst = words + len(IndexRule._fields)
    sides = (dst, rule.dst_words), (dst + rule.dst_words, rule.src_words)
    tops, is_blocked = [blocks[words - 1] for blocks, words in sides], rule.dst_words + rule.src_words > 4
    for in_blocks in (False, True):
        with f.when(is_blocked if in_blocks else ~is_blocked), f.loop(0, rule.length) as k:
            is_skipped = table[k * 2] < 0
            index = table[k * 2].max(0)
            steps = puts.select(index, k), puts.select(k, index)
            dst_offset, src_offset = (
                _offset(f, *side, step) if in_blocks else step * top
                for side, top, step in zip(sides, tops, steps, strict=True)
            )
            table[k * 2] = dst_offset
            table[k * 2 + 1] = is_skipped.select(SKIPPED, src_offset)
    f.finish(f.constant(-1))


def _refuse_repeats(f: Function, table: Pointer, length: Value) -> None:
    """After the table lies a bit for each slice. Only the words that are needed are cleared."""
    seen = table + length * 2
    with f.loop(0, length) as k:
        seen[table[k * 2].max(0) >> 6] = 0
    with f.loop(0, length) as k, f.when(table[k * 2] >= 0):  # a skipped index may repeat
        word, bit = seen + (table[k * 2] >> 6), f.constant(1) << (table[k * 2] & 63)
        with f.when((word[0] & bit).differs(0)):
            f.finish(k)
        word[0] |= bit


def _offset(f: Function, blocks: Pointer, words: Value, index: Value) -> Value:
    rest, offset = f.variable(index), f.variable(0)
    with f.loop(0, words - 2, 2) as at:
        offset.value += rest.value % blocks[at] * blocks[at + 1]
        rest.value //= blocks[at]
    return offset.value + rest.value * blocks[words - 1]
