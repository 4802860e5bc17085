"""Which layouts a dump of a given length could have."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from restride.errors import LayoutError
from restride.inspect.vendor_names import vendor_formats
from restride.layout import Layout
from restride.notation.tags import LETTERS, Tag, parse_tag

_TYPES = ("f32", "f16", "bf16", "s8", "u8", "f64", "s32", "s4")
_BLOCKS = (4, 8, 16, 32, 64, 2)
_MOST_SHOWN = 8


def fits(layout: Layout, nbytes: int) -> bool:
    """A layout with a pitch may come with the gap after its last row, or without."""
    whole = max([size * abs(stride) for dim in layout.written_blocks for size, stride in dim], default=0)
    return layout.nbytes <= nbytes <= max(layout.nbytes, layout.dtype.nbytes(whole * bool(layout.size)))


def layouts_that_fit(layout: Layout, nbytes: int) -> list[str]:
    """Those of the same shape that differ least: in the type, in one block size, in a pitch, or by a vendor's rule."""
    found = dict[Layout, str]()
    for dtype, format, pitch in _neighbours(layout, nbytes) if layout.size else []:
        with contextlib.suppress(LayoutError):
            if fits(other := Layout(layout.shape, format, dtype=dtype, pitch=pitch), nbytes):
                notes = [f"a pitch of {step} bytes" for step in (pitch or {}).values()] + [format] * (":" in format)
                found.setdefault(other, "".join([str(other), *[f"   ({note})" for note in notes]]))
    return list(found.values())[:_MOST_SHOWN]


def _neighbours(layout: Layout, nbytes: int) -> Iterator[tuple[str, str, dict[int, int] | None]]:
    own, rank = layout.dtype.name, layout.ndim
    if rank <= len(LETTERS):
        tag = parse_tag(layout.tag or layout.packed().tag or LETTERS[:rank], rank)
        plain = Tag(tag.outer, ())
        yield own, str(plain), None
        for dim in dict.fromkeys([*[dim for dim, _ in tag.inner], *range(1, rank), *range(rank)]):
            kept = tuple(block for block in tag.inner if block[0] != dim)
            yield from ((own, str(Tag(tag.outer, (*kept, (dim, size)))), None) for size in _BLOCKS)
        yield from ((dtype, str(each), None) for each in (tag, plain) for dtype in _TYPES)
        steps = 1
        for dim in tag.outer:
            steps *= Layout(layout.shape, str(tag)).written_blocks[dim][-1].size
            if steps > 1 and nbytes % steps == 0:
                yield own, str(tag), {dim: nbytes // steps}
    yield from ((own, format, None) for format in vendor_formats(layout.dtype))
