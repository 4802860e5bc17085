"""What other vendors call a layout. Every candidate is read back and compared, so no wrong name is offered."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from restride.dtypes import DType
from restride.errors import LayoutError
from restride.layout import Layout
from restride.notation import cute
from restride.notation.catalogue import FORMATS
from restride.notation.tags import Tag, parse_tag

# For each rank, the letters of oneDNN and TVM, and those of OpenVINO.
_ACTIVATIONS = {3: ("ncw", "bfx"), 4: ("nchw", "bfyx"), 5: ("ncdhw", "bfzyx")}
_WEIGHTS = {4: ("oihw", "oiyx"), 5: ("oidhw", "oizyx")}


def vendor_formats(dtype: DType) -> Iterator[str]:
    """Every fixed name with each usual value of its parameters. Of one name, those with fewer parameters come first."""
    for format in FORMATS:
        if format.bits and dtype.bits not in format.bits:
            continue
        options = [
            [*[""] * bool(parameter.default), *[f",{key}={value}" for value in parameter.choices]]
            for key, parameter in format.parameters.items()
        ]
        yield from sorted(
            (format.name + "".join(chosen) for chosen in itertools.product(*options)), key=lambda name: name.count(",")
        )


def other_names(layout: Layout, axes: str | None = None) -> list[str]:
    """Formats that give this layout, wherever it starts. They need `axes` too, if that is given."""
    found, wanted = dict[str, str](), layout.rebased()
    for format in [*_by_grammar(layout, axes), *vendor_formats(layout.dtype)] if layout.size else []:
        try:
            if Layout(layout.shape, format, dtype=layout.dtype, axes=axes).rebased() == wanted:
                found.setdefault(
                    format if format.startswith(("cute", "xla", "mlir")) else format.partition(",")[0], format
                )
        except LayoutError:
            continue
    return list(found.values())


def _by_grammar(layout: Layout, axes: str | None) -> Iterator[str]:
    if layout.tag:
        tag = parse_tag(layout.tag, layout.ndim)
        families = [family[layout.ndim] for family in (_ACTIVATIONS, _WEIGHTS) if layout.ndim in family]
        for letters, openvino in [(axes, axes.translate(str.maketrans("ncdhw", "bfzyx")))] if axes else families:
            yield f"onednn:{tag.with_letters(letters)}"
            yield (
                "tvm:"
                + "".join(letters[dim].upper() for dim in tag.outer)
                + "".join(f"{n}{letters[dim]}" for dim, n in tag.inner)
            )
            yield f"openvino:{_openvino(tag, openvino)}"
        yield from _xla(tag)
        if tag.inner:
            dims, tiles = map(list, zip(*tag.inner, strict=True))
            yield f"mlir:outer_dims_perm = {list(tag.outer)} inner_dims_pos = {dims} inner_tiles = {tiles}"
    yield f"cute:{cute.to_text(layout.written_blocks)}"


def _openvino(tag: Tag, letters: str) -> str:
    blocked = {dim for dim, _ in tag.inner}
    outer = "".join(f"_{letters[dim]}s_" if dim in blocked else letters[dim] for dim in tag.outer)
    later = [[other for other, _ in tag.inner[k + 1 :]] for k in range(len(tag.inner))]
    inner = [
        f"_{letters[dim]}s{'a' if dim in rest else 'v'}{size}"
        for (dim, size), rest in zip(tag.inner, later, strict=True)
    ]
    return "_".join(filter(None, (outer + "".join(inner)).split("_")))


def _xla(tag: Tag) -> Iterator[str]:
    """With one tile, or with a second that packs rows together."""
    order, blocked = ",".join(map(str, reversed(tag.outer))), {dim for dim, _ in tag.inner}
    if not blocked:
        yield f"xla:{{{order}}}"
        return
    sides = dict.fromkeys(itertools.dropwhile(lambda dim: dim not in blocked, tag.outer), 1)
    for dim, size in tag.inner:
        sides[dim] *= size
    tile = ",".join(map(str, sides.values()))
    yield f"xla:{{{order}:T({tile}){f'({tag.inner[-1][1]},1)' if len(tag.inner) > len(blocked) else ''}}}"
