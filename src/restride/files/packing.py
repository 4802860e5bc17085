"""Choosing which tensors of a checkpoint to pack, and into what."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from fnmatch import fnmatchcase

from restride.errors import Error, LayoutError
from restride.files.describing import Description, axes_of, layout_from_format, layout_of
from restride.files.entry import Contents, TensorEntry
from restride.files.fill_arguments import parse_fill
from restride.files.reading import map_tensor
from restride.files.writing import Job
from restride.notation import is_full_layout, parse_log_line
from restride.notation.diagnostics import suggestion
from restride.support.texts import escaped, excerpt


def plan_packing(
    contents: Contents,
    rules: Sequence[tuple[str, str]],
    skips: Sequence[str],
    *,
    unpack: bool,
    axes: str | None,
    fill: str | None,
) -> dict[str, Job | TensorEntry]:
    """What becomes of each tensor. Of the rules `(pattern, format)`, the first that matches its name wins.

    With `unpack`, packed tensors that no rule matches become row-major. All others, and those skipped, are unchanged.
    """
    for pattern, whole in rules:
        if is_full_layout(whole) and not parse_log_line(whole):
            raise LayoutError(
                f"--pack takes a format, as in '{pattern}=OIhw16i16o', and {whole} is a whole layout. "
                "Leave its type and shape out: each tensor keeps its own."
            )
    names = list(contents.entries)
    for pattern in [*[pattern for pattern, _ in rules], *skips]:
        if not any(_matches(name, pattern) for name in names):
            hint = suggestion(pattern, names) or f" The first names are {', '.join(names[:4])}."
            raise LayoutError(f"The pattern {pattern!r} matches no tensor. It must match a whole name.{excerpt(hint)}")
    jobs: dict[str, Job | TensorEntry] = dict(contents.entries)
    for name, entry in contents.entries.items():
        format = next((format for pattern, format in rules if _matches(name, pattern)), None)
        if any(_matches(name, skip) for skip in skips) or (format is None and not (unpack and entry.layout_metadata)):
            continue
        source = layout_of(entry, Description())
        try:
            letters = axes_of(entry, Description(axes=axes)) if format else None
            target = layout_from_format(format, source.shape, source.dtype, letters, None)
            options = {"fill": parse_fill(fill, target.dtype)}
            job = Job(functools.partial(map_tensor, entry, Description()), target, options, axes=letters)
            jobs[name] = job.check(source)
        except Error as error:
            raise LayoutError(
                f"{escaped(name)}, which is {source}, cannot be packed as {format}. ",
                *error.words,
                f"\nTo leave it as it is, narrow the pattern or add --skip '{escaped(name)}'.",
            ) from None
    return jobs


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)
