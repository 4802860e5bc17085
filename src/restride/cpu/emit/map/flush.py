"""Copying a contiguous segment to the destination, from the staging buffer or straight from the source."""

from __future__ import annotations

from restride.cpu.emit.cursors import Cursor, NibbleCursor, packed_nibbles
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.values import Value
from restride.cpu.plan.machine import LINE


def prefetch_ends(f: Function, dst: Cursor, count: Value) -> None:
    """Prefetch the partial cache lines at the two ends of a segment, which cannot get non-temporal stores."""
    for end in (dst.bytes, (dst + count).bytes):
        with f.when((end.as_integer() & (LINE - 1)).differs(0)):
            end.prefetch()


def emit_flush(
    f: Function, dst: Cursor, src: Cursor, count: Value, *, non_temporal: bool, prefetch_from: Pointer | None = None
) -> None:
    """Copy `count` elements.

    Only whole cache lines get non-temporal stores. The two ends share their lines with other segments, and go through
    the cache. With each non-temporal store, the line at the same offset from `prefetch_from` is prefetched.
    """
    if isinstance(dst, NibbleCursor):
        _flush_nibbles(f, dst, src, count)
        return
    dst_bytes = dst.bytes
    src_bytes = src.bytes
    nbytes = count * dst.dtype.itemsize
    if not non_temporal:
        f.copy_bytes(dst_bytes, src_bytes, nbytes)
        return
    lines_start = ((0 - dst_bytes.as_integer()) & (LINE - 1)).min(nbytes)
    lines_stop = nbytes - ((nbytes - lines_start) & (LINE - 1))
    with f.when(lines_start > 0):
        f.copy_bytes(dst_bytes, src_bytes, lines_start)
    with f.loop(lines_start, lines_stop, LINE) as offset:
        if prefetch_from:
            (prefetch_from + offset).prefetch()
        (dst_bytes + offset).store((src_bytes + offset).load(LINE), non_temporal_alignment=LINE)
    with f.when(lines_stop < nbytes):
        f.copy_bytes(dst_bytes + lines_stop, src_bytes + lines_stop, nbytes - lines_stop)


def _flush_nibbles(f: Function, dst: NibbleCursor, buffer: Cursor, count: Value) -> None:
    """Copy 4-bit elements to a segment that may start and end in the middle of a byte.

    The buffer either has a byte for each element, or is already packed.
    """
    leading = dst.position & 1  # the number of elements before the first whole byte
    nbytes = (count - leading) >> 1
    whole_bytes = (dst + leading).bytes

    def copy_vector(offset: Value, lanes: int) -> None:
        src = buffer + (leading + offset * 2)
        packed = src.pairs(lanes) if isinstance(src, NibbleCursor) else packed_nibbles(src.load(2 * lanes))
        (whole_bytes + offset).store(packed)

    with f.when(leading.differs(0)):
        _replace_nibble(f, dst.bytes, buffer.load(1).lane(0), shift=4)
    # One of these loops runs: that with the widest vector that fits. Its last vector overlaps the one before.
    widths = sorted({f.target.vector_bytes, 16, 4, 1}, reverse=True)
    for wider, lanes in zip((None, *widths), widths, strict=False):
        is_widest_fit = nbytes >= lanes if wider is None else (nbytes >= lanes) & (nbytes < wider)
        with f.when(is_widest_fit), f.loop(0, nbytes, lanes) as offset:
            copy_vector(offset.min(nbytes - lanes), lanes)
    with f.when(((count - leading) & 1).differs(0)):
        _replace_nibble(f, whole_bytes + nbytes, (buffer + (count - 1)).load(1).lane(0), shift=0)


def _replace_nibble(f: Function, byte: Pointer, value: Value, shift: int) -> None:
    """Write half of a byte. The update is atomic, because another thread may be writing the other half."""
    with f.forever() as leave_if:
        old = byte[0]
        leave_if(byte.exchange_if(old, old & (0xF0 >> shift) | (value & 15) << shift))
