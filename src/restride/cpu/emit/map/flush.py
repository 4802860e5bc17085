"""Moving a segment, staged or straight from the source, to its place in the destination."""

from __future__ import annotations

from restride.cpu.emit.cursors import Cursor, NibbleCursor, packed_nibbles
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.values import Value
from restride.cpu.plan.machine import LINE


def prefetch_ends(f: Function, dst: Cursor, count: Value) -> None:
    """Fetch the lines that a streamed segment will write only in part, while its cache block is still being staged."""
    for end in (dst.bytes, (dst + count).bytes):
        with f.when((end.as_integer() & (LINE - 1)).differs(0)):
            end.prefetch()


def emit_flush(
    f: Function, dst: Cursor, stage: Cursor, count: Value, *, non_temporal: bool, ahead: Pointer | None = None
) -> None:
    """Only whole lines are streamed. The two ends share theirs with other segments, and go through the cache.

    Along with those lines, as many at `ahead` are prefetched.
    """
    if isinstance(dst, NibbleCursor):
        _flush_nibbles(f, dst, stage, count)
        return
    to, source, nbytes = dst.bytes, stage.bytes, count * dst.dtype.itemsize
    if not non_temporal:
        f.copy_bytes(to, source, nbytes)
        return
    head = ((0 - to.as_integer()) & (LINE - 1)).min(nbytes)
    tail = nbytes - ((nbytes - head) & (LINE - 1))
    with f.when(head > 0):
        f.copy_bytes(to, source, head)
    with f.loop(head, tail, LINE) as at:
        if ahead:
            (ahead + at).prefetch()
        (to + at).store((source + at).load(LINE), non_temporal_alignment=LINE)
    with f.when(tail < nbytes):
        f.copy_bytes(to + tail, source + tail, nbytes - tail)


def _flush_nibbles(f: Function, dst: NibbleCursor, stage: Cursor, count: Value) -> None:
    """The buffer has a byte for each element, or is packed already. The segment may start and end within a byte."""
    head = dst.position & 1
    pairs, to = (count - head) >> 1, (dst + head).bytes

    def pack(at: Value, lanes: int) -> None:
        source = stage + (head + at * 2)
        packed = source.pairs(lanes) if isinstance(source, NibbleCursor) else packed_nibbles(source.load(2 * lanes))
        (to + at).store(packed)

    with f.when(head.differs(0)):
        _replace_nibble(dst.bytes, stage.load(1).lane(0), 4)
    widths = sorted({f.target.vector_bytes, 16, 4, 1}, reverse=True)  # the widest that fits, with an overlapping last
    for wider, lanes in zip((None, *widths), widths, strict=False):
        fits = pairs >= lanes if wider is None else (pairs >= lanes) & (pairs < wider)
        with f.when(fits), f.loop(0, pairs, lanes) as at:
            pack(at.min(pairs - lanes), lanes)
    with f.when(((count - head) & 1).differs(0)):
        _replace_nibble(to + pairs, (stage + (count - 1)).load(1).lane(0), 0)


def _replace_nibble(byte: Pointer, value: Value, shift: int) -> None:
    """Atomically, because another thread may be writing the other half."""
    byte.atomic("and", 0xF0 >> shift)
    byte.atomic("or", (value & 15) << shift)
