"""The runner's first step for a take or a put: check the indices, and fill the table of `cpu.index_rules`."""

from __future__ import annotations

from restride.cpu.abi import SKIPPED, IndexRule
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.values import I8, Value, integer


def emit_index_offsets(f: Function) -> None:
    """Emit `index_offsets(rule, indices, table)`, which returns the position of an invalid index, or else -1."""
    words = Pointer(f.arguments[0])
    indices = Pointer(f.arguments[1], I8)
    table = Pointer(f.arguments[2])
    rule = words.record(IndexRule)
    _copy_checked_indices(f, rule, indices, table)
    is_put = rule.puts.differs(0)
    with f.when(is_put):
        _refuse_repeats(f, table, rule.length)

    # Replace each index by its two offsets. An axis with no blocks gets a loop of its own, which needs no division.
    dst_blocks = words + len(IndexRule._fields)
    src_blocks = dst_blocks + rule.dst_words
    dst_stride = dst_blocks[rule.dst_words - 1]
    src_stride = src_blocks[rule.src_words - 1]
    is_blocked = rule.dst_words + rule.src_words > 4
    for with_blocks in (False, True):
        with f.when(is_blocked if with_blocks else ~is_blocked), f.loop(0, rule.length) as k:
            is_skipped = table[k * 2] < 0
            index = table[k * 2].max(0)
            dst_index = is_put.select(index, k)
            src_index = is_put.select(k, index)
            if with_blocks:
                dst_offset = _blocked_offset(f, dst_blocks, rule.dst_words, dst_index)
                src_offset = _blocked_offset(f, src_blocks, rule.src_words, src_index)
            else:
                dst_offset = dst_index * dst_stride
                src_offset = src_index * src_stride
            table[k * 2] = dst_offset
            table[k * 2 + 1] = is_skipped.select(SKIPPED, src_offset)
    f.finish(f.constant(-1))


def _copy_checked_indices(f: Function, rule: IndexRule[Value], indices: Pointer, table: Pointer) -> None:
    """Copy each index to the first word of its entry, wrapping negative ones. Return at one that is out of range."""
    for bits in (8, 16, 32, 64):
        with f.when(rule.bits.equals(bits)), f.loop(0, rule.length) as k:
            raw = (indices + k * rule.stride).to(integer(bits))[0]
            index = rule.signed.differs(0).select(raw.resized(64, signed=True), raw.resized(64))
            with f.when((index < rule.least) | (index >= rule.size)):
                f.finish(k)
            table[k * 2] = (index < 0).select(index + rule.wrap, index)


def _refuse_repeats(f: Function, table: Pointer, length: Value) -> None:
    """Return at the first repeated index. A bitmap of slices follows the table; only its used words are cleared."""
    seen = table + length * 2
    with f.loop(0, length) as k:
        seen[table[k * 2].max(0) >> 6] = 0
    with f.loop(0, length) as k, f.when(table[k * 2] >= 0):  # A skipped index may repeat.
        word = seen + (table[k * 2] >> 6)
        bit = f.constant(1) << (table[k * 2] & 63)
        with f.when((word[0] & bit).differs(0)):
            f.finish(k)
        word[0] |= bit


def _blocked_offset(f: Function, blocks: Pointer, word_count: Value, index: Value) -> Value:
    """Return the offset of an index along an axis whose blocks are given as sizes and strides, innermost first."""
    quotient = f.variable(index)
    offset = f.variable(0)
    with f.loop(0, word_count - 2, 2) as word:
        offset.value += quotient.value % blocks[word] * blocks[word + 1]
        quotient.value //= blocks[word]
    return offset.value + quotient.value * blocks[word_count - 1]
