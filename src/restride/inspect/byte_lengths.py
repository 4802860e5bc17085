"""Checking a layout against the length of a dump, and suggesting similar layouts that have that length."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from restride.errors import LayoutError
from restride.inspect.vendor_names import vendor_formats
from restride.layout import Layout
from restride.notation.tags import LETTERS, Tag, parse_tag

_COMMON_TYPES = ("f32", "f16", "bf16", "s8", "u8", "f64", "s32", "s4")
_COMMON_BLOCK_SIZES = (4, 8, 16, 32, 64, 2)
_MAX_SUGGESTIONS = 8


def fits(layout: Layout, nbytes: int) -> bool:
    """Return whether a dump of `nbytes` has the layout's length. The gap after a pitch's last row is optional."""
    max_bytes = layout.nbytes
    if layout.size:
        extents = [size * abs(stride) for blocks in layout.written_blocks for size, stride in blocks]
        max_bytes = max(max_bytes, layout.dtype.nbytes(max(extents, default=0)))
    return layout.nbytes <= nbytes <= max_bytes


def layouts_that_fit(layout: Layout, nbytes: int) -> list[str]:
    """Describe a few layouts that have the shape of `layout` and the length `nbytes`, for an error message."""
    if not layout.size:
        return []
    descriptions: dict[Layout, str] = {}
    for dtype, format, pitch in _similar_layouts(layout, nbytes):
        with contextlib.suppress(LayoutError):
            candidate = Layout(layout.shape, format, dtype=dtype, pitch=pitch)
            if fits(candidate, nbytes):
                remarks = [f"   (a pitch of {pitch_bytes} bytes)" for pitch_bytes in (pitch or {}).values()]
                if ":" in format:  # It is a vendor's name.
                    remarks.append(f"   ({format})")
                descriptions.setdefault(candidate, str(candidate) + "".join(remarks))
    return list(descriptions.values())[:_MAX_SUGGESTIONS]


def _similar_layouts(layout: Layout, nbytes: int) -> Iterator[tuple[str, str, dict[int, int] | None]]:
    """Yield the type, format and pitch of layouts that differ little from `layout`, the likeliest first.

    They have no blocks, another size for one block, another type, or a pitch. Every vendor's format follows them.
    """
    dtype = layout.dtype.name
    rank = layout.ndim
    if rank <= len(LETTERS):
        tag = parse_tag(layout.tag or layout.packed().tag or LETTERS[:rank], rank)
        unblocked = Tag(tag.outer, ())
        yield dtype, str(unblocked), None

        blocked_dims = [dim for dim, _ in tag.inner]
        for dim in dict.fromkeys([*blocked_dims, *range(1, rank), *range(rank)]):  # The batch is rarely blocked.
            other_blocks = [block for block in tag.inner if block[0] != dim]
            for size in _COMMON_BLOCK_SIZES:
                yield dtype, str(Tag(tag.outer, (*other_blocks, (dim, size)))), None

        for format, other_dtype in itertools.product((str(tag), str(unblocked)), _COMMON_TYPES):
            yield other_dtype, format, None

        step_count = 1
        for dim in tag.outer:
            step_count *= Layout(layout.shape, str(tag)).written_blocks[dim][-1].size
            if step_count > 1 and nbytes % step_count == 0:
                yield dtype, str(tag), {dim: nbytes // step_count}
    for format in vendor_formats(layout.dtype):
        yield dtype, format, None
