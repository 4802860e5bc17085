"""Rendering a layout's picture as SVG. Horizontal positions are in pixels, and vertical positions in lines."""

from __future__ import annotations

import html

from restride.inspect.picture import PADDING_COLOUR, PALETTE, Cell, Picture

_FONT = 'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="13"'
_GREY = ' fill="#666"'
_GREY_RIGHT_ALIGNED = f' text-anchor="end"{_GREY}'

# These sizes are in pixels.
_CHAR_WIDTH = 7.8
_LINE_HEIGHT = 22
_MARGIN = 12
_MIN_CELL_WIDTH = 28
_LEGEND_ITEM_WIDTH = 110

_LEGEND = (Cell("element", "", PALETTE[0]), Cell("padding", "", PADDING_COLOUR), Cell("gap", "", PADDING_COLOUR))


def render(picture: Picture, title: str) -> str:
    """Return an SVG document with the title, the picture's rows and a legend."""
    start_chars, fixed_chars, cell_chars = picture.widths
    offsets_right = _MARGIN + start_chars * _CHAR_WIDTH
    cells_left = _MARGIN + (start_chars + fixed_chars + 3) * _CHAR_WIDTH
    cell_width = max(_MIN_CELL_WIDTH, (cell_chars + 1) * _CHAR_WIDTH)
    elements = [
        _label(_MARGIN, 0.4, title, ' font-weight="bold"'),
        _label(offsets_right, 1.5, "slot", _GREY_RIGHT_ALIGNED),
        _label(cells_left, 1.5, picture.heading, _GREY),
    ]
    for position, row in enumerate(picture.rows):
        line = position + 2.5
        elements.append(_label(offsets_right, line, str(row.start) if row else ":", _GREY_RIGHT_ALIGNED))
        if row is None:
            continue
        elements.append(_label(offsets_right + 2 * _CHAR_WIDTH, line, row.fixed_indices))
        for column, cell in enumerate(row.cells):
            x = cells_left + column * cell_width
            elements.append(_box(x, line, cell, cell_width))
            if cell.kind == "element":
                elements.append(_label(x + cell_width / 2 - 1, line, cell.text, ' text-anchor="middle"'))
    legend_line = len(picture.rows) + 3
    for position, cell in enumerate(_LEGEND):
        x = _MARGIN + _LEGEND_ITEM_WIDTH * position
        elements += [_box(x, legend_line, cell, width=24), _label(x + 28, legend_line, cell.kind)]

    columns = max(len(row.cells) for row in picture.rows if row)
    right_edge = max(
        cells_left + columns * cell_width,
        cells_left + len(picture.heading) * _CHAR_WIDTH,
        _MARGIN + len(title) * _CHAR_WIDTH,
        len(_LEGEND) * _LEGEND_ITEM_WIDTH,
    )
    size = f'width="{right_edge + _MARGIN:.0f}" height="{(legend_line + 1.5) * _LINE_HEIGHT:.0f}"'
    opening_tag = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {_FONT}>'
    background = f'<rect {size} fill="#fff"/>'
    return "\n".join([opening_tag, background, *elements, "</svg>\n"])


def _label(x: float, line: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{line * _LINE_HEIGHT + 15:.0f}"{style}>{html.escape(text)}</text>'


def _box(x: float, line: float, cell: Cell, width: float) -> str:
    """Return the rectangle of a cell. A gap is hollow and dashed, and a marked cell has a red outline."""
    fill = "none" if cell.kind == "gap" else "#{:02x}{:02x}{:02x}".format(*cell.colour)
    if cell.is_marked:
        stroke = 'stroke="#d00" stroke-width="2"'
    elif cell.kind == "gap":
        stroke = 'stroke="#999" stroke-dasharray="3"'
    else:
        stroke = 'stroke="#fff"'
    geometry = f'x="{x:.0f}" y="{line * _LINE_HEIGHT + 1:.0f}" width="{width - 2:.0f}" height="{_LINE_HEIGHT - 2}"'
    return f'<rect {geometry} fill="{fill}" {stroke}/>'
