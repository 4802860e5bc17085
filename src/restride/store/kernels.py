"""Compiled kernels on disk. LLVM crashes on a damaged object file, so every entry has a checksum.

An entry has this form:

    restride-kernel 1 <SHA-256 of the entry's name and all that follows this line>
    <a description, for people>
    <the object code>
"""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path
from typing import NamedTuple

from restride.store.folder import Folder, root

MAX_KERNELS = 4096
MAX_BYTES = 64 << 20


class StoredKernel(NamedTuple):
    description: str
    object_code: bytes


def folder() -> Folder:
    return _folder(root())


@functools.cache
def _folder(store: Path) -> Folder:
    return Folder(store, "kernels", ".kernel", MAX_KERNELS, MAX_BYTES)


def _header(name: str, body: bytes) -> bytes:
    return b"restride-kernel 1 " + hashlib.sha256(name.encode() + body).hexdigest().encode()


def parse(name: str, content: bytes | None) -> StoredKernel | None:
    """Return the kernel in an entry, or None if the entry is missing or damaged."""
    header, _, body = (content or b"").partition(b"\n")
    if header != _header(name, body):
        return None
    description, _, object_code = body.partition(b"\n")
    return StoredKernel(description.decode(errors="replace"), object_code)


def load(name: str) -> StoredKernel | None:
    return parse(name, folder().read(name))


def save(name: str, kernel: StoredKernel) -> bool:
    body = kernel.description.encode() + b"\n" + kernel.object_code
    return folder().write(name, _header(name, body) + b"\n" + body)
