"""Reading text as any editor or shell saves it: UTF-8 or UTF-16, with or without a BOM, with any line ends.

And showing text that came from a file, which must not be able to steer a terminal.
"""

from __future__ import annotations

import io
import json
from collections.abc import Generator
from pathlib import Path

from restride.errors import FileError

_LONGEST_LINE = 1 << 16


def text_of(path: Path, most: int, errors: str = "strict") -> str:
    with open(path, "rb") as file:
        data = file.read(most + 1)
    if len(data) > most:
        raise FileError(f"{path} has over {most} bytes, which is too long for what it should hold. Check the name.")
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError:
        raise FileError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from None


def escaped(text: object, keep: str = "") -> str:
    r"""With each character that does not print, but for those in `keep`, as Python would write it.

    >>> print(escaped("café\x1b[2J\n"))
    café\x1b[2J\n
    """
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in str(text))


def excerpt(text: object, keep: str = "") -> str:
    """Escaped, and short enough for a message."""
    whole = str(text)
    return escaped(whole if len(whole) <= 400 else f"{whole[:200]} ... {whole[-200:]}", keep)


def lines_of(stream: io.BufferedReader) -> Generator[str, None, None]:
    """In bounded memory: an endless line comes in parts. Bytes that are not text do no harm."""
    text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors="replace")
    try:
        yield from iter(lambda: text.readline(_LONGEST_LINE), "")
    finally:
        text.detach()
