"""Reading text files, and displaying their contents safely.

A file may be UTF-8 or UTF-16, with or without a BOM, and with any line endings, as editors and shells save them. Text
from a file is escaped before it is displayed, so that it cannot send control sequences to a terminal.
"""

from __future__ import annotations

import io
import json
from collections.abc import Generator
from pathlib import Path

from restride.errors import FileError

_MAX_LINE_LENGTH = 1 << 16


def text_of(path: Path, max_bytes: int, errors: str = "strict") -> str:
    """Read and decode a text file of at most `max_bytes`."""
    with open(path, "rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise FileError(
            f"{path} has over {max_bytes} bytes, which is too long for what it should hold. Check the name."
        )
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError:
        raise FileError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from None


def escaped(text: object, keep: str = "") -> str:
    r"""Return the text with every unprintable character, except those in `keep`, escaped as Python would write it.

    >>> print(escaped("café\x1b[2J\n"))
    café\x1b[2J\n
    """
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in str(text))


def excerpt(text: object, keep: str = "") -> str:
    """Return the text escaped, and with its middle left out if it is too long for a message."""
    string = str(text)
    return escaped(string if len(string) <= 400 else f"{string[:200]} ... {string[-200:]}", keep)


def lines_of(stream: io.BufferedReader) -> Generator[str, None, None]:
    """Yield a stream's lines in bounded memory. A very long line comes in parts, and invalid bytes are replaced."""
    text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors="replace")
    try:
        yield from iter(lambda: text.readline(_MAX_LINE_LENGTH), "")
    finally:
        text.detach()
