"""Raw dumps: bytes alone, with the note in a file beside them."""

from __future__ import annotations

import os
import re
from pathlib import Path

from restride.errors import FileError
from restride.files.entry import LONE_NAME, Contents, Entry, Note, as_note, note_text, parse_note
from restride.texts import text_of

MOST_NOTE_BYTES = 64 << 10


def note_path(path: Path) -> Path:
    path = Path(os.path.realpath(path)) if path.is_symlink() else path
    return path.with_name(f"{path.name}.restride.json")


def read(path: Path) -> Contents:
    beside, note = note_path(path), None
    if beside.exists():
        if not beside.is_file():
            raise FileError(f"The layout note {beside} is not an ordinary file. Mend it or remove it.")
        note = as_note(parse_note(text_of(beside, MOST_NOTE_BYTES), "layout", str, beside), beside)
    return Contents({LONE_NAME: Entry(path, LONE_NAME, 0, path.stat().st_size, note=note)})


def may_be_data(path: Path) -> bool:
    """False if it starts as lines of text, gzip or a pickle do. Then nobody is advised to take part of it for a
    tensor."""
    with open(path, "rb") as file:
        head = file.read(256)
    is_text = b"\n" in head and re.fullmatch(rb"[\t-\r\x1a -~]+|(?:[\t-\r -~]\0)+", head)
    return not (is_text or re.match(rb"\x1f\x8b\x08|\x80[\x04\x05]\x95", head))


def companions(path: Path, note: Note) -> dict[Path, bytes]:
    return {note_path(path): f"{note_text(**note.fields())}\n".encode()}
