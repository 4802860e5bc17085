"""A layout in words, numbers and a picture."""

from __future__ import annotations

import html
import math
import textwrap
from collections.abc import Sequence
from typing import Any

from restride.errors import LayoutError
from restride.inspect import formulas, picture, svg
from restride.inspect.vendor_names import other_names
from restride.layout import Layout
from restride.layout.checks import integer, integers
from restride.notation import check_axes, parse_log_line
from restride.notation.tags import LETTERS


class Explanation:
    """Prints as text, and shows as a picture in a notebook."""

    _notes: Sequence[str] = ()  # of a pasted line

    def __init__(self, layout: Layout, axes: str | None, index: Sequence[int] | None, offset: int | None) -> None:
        self.layout, self._axes = layout, axes
        self._names = (
            list(axes or LETTERS[: layout.ndim])
            if axes or layout.ndim <= len(LETTERS)
            else [f"i{dim}" for dim in range(layout.ndim)]
        )
        self._queries = {}
        if index is not None:
            self._queries["index"] = self._slot(layout.offset_of(index), integers(index, "An index"))
        if offset is not None:
            self._queries["offset"] = self._slot(integer(offset, "An offset"), layout.index_at(offset))

    def _slot(self, offset: int, index: tuple[int, ...] | None) -> dict[str, Any]:
        layout = self.layout
        if index is None:
            kind = "a hole" if 0 <= offset - layout.lowest < layout.span else "outside the span"
        else:
            kind = "an element" if all(map(int.__lt__, index, layout.shape)) else "padding"
        return {"offset": offset, "byte": offset * layout.dtype.bits // 8, "index": index, "is": kind}

    def _bytes(self, slots: int) -> float:
        bits = slots * self.layout.dtype.bits
        return bits / 8 if bits % 8 else bits // 8

    def as_dict(self) -> dict[str, Any]:
        """Where the padding of two dims meets, it counts for the earlier one."""
        layout, shape, padded = self.layout, self.layout.shape, self.layout.padded_shape
        waste = [
            {
                "dim": name,
                "size": shape[d],
                "padded": padded[d],
                "bytes": self._bytes(math.prod([*shape[:d], padded[d] - shape[d], *padded[d + 1 :]])),
            }
            for d, name in enumerate(self._names)
            if layout.is_padded and padded[d] > shape[d]
        ]
        return {
            "layout": str(layout),
            "dtype": str(layout.dtype),
            "shape": shape,
            "padded_shape": padded,
            "storage_shape": layout.storage_shape,
            "nbytes": layout.nbytes,
            "data_bytes": self._bytes(layout.size),
            "padding_bytes": self._bytes(layout.padding_size),
            "hole_bytes": None
            if layout.is_overlapping
            else self._bytes(layout.span - layout.size - layout.padding_size),
            "padding": waste,
            "packed": layout.is_packed,
            "contiguous": layout.is_contiguous,
            "overlapping": layout.is_overlapping,
            "formula": formulas.formula(layout, self._names),
            "names": other_names(layout, self._axes),
            **self._queries,
            **({"notes": list(self._notes)} if self._notes else {}),
        }

    def code(self, language: str) -> str:
        """The layout's offsets in "c", "numpy" or "cute"."""
        if language not in formulas.LANGUAGES:
            raise LayoutError(f"Code can be written in {', '.join(formulas.LANGUAGES)}, and not in {language!r}.")
        return formulas.code(self.layout, self._names, language)

    def _picture(self) -> picture.Picture:
        return picture.draw(self.layout, self._names, [query["offset"] for query in self._queries.values()])

    def svg(self) -> str:
        if not self.layout.span:
            raise LayoutError(f"{self.layout} is empty, so there is nothing to draw.")
        return svg.render(self._picture(), str(self.layout))

    def _summary(self) -> str:
        facts, layout = self.as_dict(), self.layout
        shares = [
            f"{facts[f'{part}_bytes']} {word}"
            for part, word in (("data", "of data"), ("padding", "of padding"), ("hole", "in holes"))
            if facts[f"{part}_bytes"]
        ]
        if layout.is_overlapping:
            shares = [f"shared by elements that would take {facts['data_bytes']} on their own"]
        shares += [f"{self._bytes(layout.lowest)} before the first slot"] * bool(layout.span and layout.lowest)
        shares += [f"{self._bytes(layout._trailing_padding)} in the tail"] * bool(layout._trailing_padding)
        kinds = [kind for kind in ("contiguous", "packed", "overlapping") if facts[kind]]
        lines = [
            ("shape", f"{layout.shape}, with the dims called {', '.join(self._names)}" if self._names else "()"),
            ("padded", str(layout.padded_shape)),
            ("storage", f"{layout.storage_shape}, {kinds[0] if kinds else 'with holes'}"),
            ("bytes", f"{layout.nbytes}: {', '.join(shares) or 'it is empty'}"),
            *[
                ("", "dim {dim} is padded from {size} to {padded}, which wastes {bytes} bytes".format_map(each))
                for each in facts["padding"]
            ],
            ("offset", facts["formula"]),
            *[("also" * (k == 0), line) for k, line in enumerate(_wrapped(facts["names"]))],
            *[("note", note) for note in self._notes],
        ]
        for query in self._queries.values():
            index = "" if query["index"] is None else f": index {query['index']}"
            lines.append(("marked", f"slot {query['offset']}, in byte {query['byte']}, is {query['is']}{index}"))
        return "\n".join([str(layout), *[f"  {name:8} {value}" for name, value in lines]])

    def text(self, *, colour: bool = False) -> str:
        drawing = "\n\n" + textwrap.indent(self._picture().text(colour=colour), "  ") if self.layout.span else ""
        return self._summary() + drawing

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self._summary())}</pre>{self.svg() if self.layout.span else ''}"

    def _repr_svg_(self) -> str | None:
        return self.svg() if self.layout.span else None


def explain(
    layout: Any, *, index: Sequence[int] | None = None, offset: int | None = None, axes: str | None = None
) -> Explanation:
    """Describe a `Layout`, its text, a `Tensor` or an array. `index` and `offset` ask about one slot each.

    >>> explain("f16[1,3,2,2]:tensorrt:CHW16").as_dict()["padding"]
    [{'dim': 'b', 'size': 3, 'padded': 16, 'bytes': 104}]
    """
    line = None
    if isinstance(layout, str):
        layout, line = Layout.parse(layout, axes=axes), parse_log_line(layout)
    elif not isinstance(layout, Layout):
        layout = Layout.of(layout)
    if axes is not None:
        check_axes(axes, layout.ndim)
    explanation = Explanation(layout, axes, index, offset)
    if line:
        explanation._notes = line.notes
    return explanation


def _wrapped(names: Sequence[str]) -> list[str]:
    """No name is broken across lines, so that each can be copied."""
    lines: list[str] = []
    for name in names:
        if lines and len(lines[-1]) + len(name) < 85:
            lines[-1] += f"   {name}"
        else:
            lines.append(name)
    return lines
