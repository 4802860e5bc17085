"""The text of a problem's key. Tunings are stored under it, so what a key once meant it must go on meaning.

    v1 reorder src=f32[2,3]:strides(1,2) dst=s8[2,3]:strides(3,1) dst_scale=[2,1] rounding=away

After the version and the operation comes `name=value` for each field, in order. One that is at its default is left out,
so a field that is added later leaves old keys as they were.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from restride.errors import Error, LayoutError
from restride.layout import Layout
from restride.notation.text import LayoutText, explicit_format, parse_shape

VERSION = "v1"
MOST_CHARACTERS = 32_768  # room for three layouts of the longest text, and the rest


def key_of(operation: str, problem: Any) -> str:
    values = ((field, getattr(problem, field.name)) for field in dataclasses.fields(problem))
    words = [f"{field.name}={_spelt(value)}" for field, value in values if value != field.default]
    return " ".join([VERSION, operation, *words])


def problem_from(key: str, classes: Mapping[str, type]) -> Any:
    if not isinstance(key, str):
        raise LayoutError(f"A key is text, as problem.key gives it, and not a {type(key).__name__}.")
    if len(key) > MOST_CHARACTERS:
        raise LayoutError(f"The text has {len(key)} characters, and a key has at most {MOST_CHARACTERS}. Give one key.")
    version, operation, *words = [*key.split(), "", ""][: max(2, len(key.split()))]
    if version != VERSION or operation not in classes:
        raise LayoutError(f"{key!r} is not a key. One starts with {VERSION} and one of: {', '.join(classes)}.")
    fields = dict(word.partition("=")[::2] for word in words)
    known = [field.name for field in dataclasses.fields(classes[operation])]
    if len(fields) < len(words) or not set(fields) <= set(known):
        raise LayoutError(f"The key {key!r} has a repeated or unknown field. Those of {operation} are {known}.")
    try:
        problem = classes[operation](**{name: _read(value) for name, value in fields.items()})
    except TypeError as error:
        raise error if isinstance(error, Error) else LayoutError(f"The key {key!r} is incomplete: {error}.") from None
    if any(isinstance(getattr(problem, name), bool) != (value in ("true", "false")) for name, value in fields.items()):
        raise LayoutError(f"The key {key!r} has a flag that is neither true nor false.")
    return problem


def _spelt(value: object) -> str:
    if isinstance(value, Layout):  # never as a tag, which would tie stored keys to the rules for finding one
        format = explicit_format(value.shape, value.written_blocks)
        return str(LayoutText(value.dtype.name, value.shape, format, value.offset if value.lowest else None))
    if isinstance(value, tuple) and value and isinstance(value[0], Layout):
        return "|".join(map(_spelt, value))
    return f"[{','.join(map(str, value))}]" if isinstance(value, tuple) else str(value).lower()


def _read(text: str) -> object:
    if "|" in text:
        return tuple(map(Layout.parse, text.split("|")))
    if text.startswith("[") and text.endswith("]"):
        return parse_shape(text[1:-1])
    return Layout.parse(text) if "[" in text else {"true": True, "false": False}.get(text, text)
