"""Raw dumps: bytes alone, with their layout in a sidecar file.

Another program can overwrite a dump and leave its sidecar, so the sidecar holds a checksum of a sample of the dump.
"""

from __future__ import annotations

import os
import re
import zlib
from pathlib import Path
from typing import IO

from restride.errors import FileError, Option
from restride.files.entry import LONE_NAME, Contents, Note, TensorEntry, as_note, note_text, parse_note
from restride.support.texts import text_of

MOST_NOTE_BYTES = 64 << 10

# These are part of the stored format: another sample needs another key.
_CHECKSUM_KEY = "sample_crc32"
_SAMPLE_BLOCKS = 256
_BLOCK_BYTES = 4096


def note_path(path: Path) -> Path:
    path = Path(os.path.realpath(path)) if path.is_symlink() else path
    return path.with_name(f"{path.name}.restride.json")


def read(path: Path) -> Contents:
    """Read a dump together with its sidecar, if it has one."""
    if not (beside := note_path(path)).exists():
        return read_bytes(path)
    if not beside.is_file():
        raise FileError(f"The sidecar {beside} is not an ordinary file. Remove it.")
    fields = parse_note(text_of(beside, MOST_NOTE_BYTES), "layout", str, beside)
    note = as_note(fields, beside)
    with open(path, "rb") as file:
        is_stale = _CHECKSUM_KEY in fields and fields[_CHECKSUM_KEY] != _checksum(file)
    if is_stale:
        raise FileError(
            f"{path} was changed or cut short after {beside} was written, so its layout may no longer be "
            f"{note.layout}. Remove that sidecar",
            [" or pass ", Option("as_bytes=True")],
            [", and give the layout with ", Option("layout=")],
            ".",
        )
    return read_bytes(path, note)


def read_bytes(path: Path, note: Note | None = None) -> Contents:
    return Contents({LONE_NAME: TensorEntry(path, LONE_NAME, 0, path.stat().st_size, layout_metadata=note)})


def may_be_data(path: Path) -> bool:
    """False if it starts as lines of text, gzip or a pickle do. Then nobody is advised to take part of it for a
    tensor."""
    with open(path, "rb") as file:
        head = file.read(256)
    is_text = b"\n" in head and re.fullmatch(rb"[\t-\r\x1a -~]+|(?:[\t-\r -~]\0)+", head)
    return not (is_text or re.match(rb"\x1f\x8b\x08|\x80[\x04\x05]\x95", head))


def sidecar(note: Note, dump: IO[bytes]) -> bytes:
    """Return the content of the sidecar for a dump that has been written."""
    fields = note.fields() | {_CHECKSUM_KEY: _checksum(dump)}
    return f"{note_text(**fields)}\n".encode()


def _checksum(dump: IO[bytes]) -> str:
    """Return the CRC-32 of a file of up to 1 MiB, or of evenly spaced blocks from its first byte to its last."""
    size = dump.seek(0, os.SEEK_END)
    if size <= _SAMPLE_BLOCKS * _BLOCK_BYTES:
        starts = list(range(0, size, _BLOCK_BYTES))
    else:
        starts = [block * (size - _BLOCK_BYTES) // (_SAMPLE_BLOCKS - 1) for block in range(_SAMPLE_BLOCKS)]
    crc = 0
    for start in starts:
        dump.seek(start)
        crc = zlib.crc32(dump.read(_BLOCK_BYTES), crc)
    return f"{crc:08x}"
