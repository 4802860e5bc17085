"""A whole store as one zip file, to carry from a tuned machine to an image."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import IO

from restride.errors import LayoutError
from restride.store import kernels, tunings
from restride.store.folder import MAX_ENTRY_BYTES, Folder, is_own_name

Parse = Callable[[str, bytes | None], object]


def _sections(with_kernels: bool) -> Iterator[tuple[Folder, Parse]]:
    yield tunings.tunings().folder, tunings.parse
    if with_kernels:
        yield kernels.folder(), kernels.parse


def export_to(file: IO[bytes], *, with_kernels: bool) -> Counter[str]:
    counts = Counter[str]()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for folder, parse in _sections(with_kernels):
            for entry in folder.entries():
                content = folder.read(entry.name, counts_as_use=False)
                if content and parse(entry.name, content):
                    archive.writestr(f"{folder.path.name}/{entry.name}{folder.suffix}", content)
                    counts[folder.path.name] += 1
    return counts


def import_from(file: IO[bytes], *, with_kernels: bool) -> Counter[str]:
    """Add the sound entries. Nothing is added from an archive that cannot be read to its end."""
    found, counts = [], Counter[str]()
    try:
        with zipfile.ZipFile(file) as archive:
            counts["skipped"] = sum(not member.is_dir() for member in archive.infolist())
            for folder, parse in _sections(with_kernels):
                for member in archive.infolist():
                    match = re.fullmatch(rf"{folder.path.name}/(\w+)\{folder.suffix}", member.filename, re.ASCII)
                    if (
                        match
                        and is_own_name(match[1])
                        and member.file_size <= MAX_ENTRY_BYTES
                        and parse(match[1], content := archive.read(member))
                    ):
                        found.append((folder, match[1], content))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        raise LayoutError(f"That is not a whole archive from `restride cache export`: {error}.") from None
    for folder, name, content in found:
        if not folder.write(name, content):
            raise LayoutError(f"{folder.path} cannot be written to. Set RESTRIDE_CACHE_DIR to a folder of your own.")
        counts[folder.path.name] += 1
        counts["skipped"] -= 1
    return counts
