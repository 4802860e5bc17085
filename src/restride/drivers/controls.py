"""Text from a log or a batch file, made safe for a terminal."""

from __future__ import annotations


def escaped(text: str) -> str:
    r"""
    >>> print(escaped("a\x1b[2J\nb"))
    a\x1b[2J\nb
    """
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
