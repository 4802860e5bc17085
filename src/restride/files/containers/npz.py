"""Reading NumPy's `.npz`, which is a zip of `NAME.npy` files that may be compressed."""

from __future__ import annotations

import functools
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from restride.arrays import Array
from restride.errors import Error
from restride.files.containers import npy
from restride.files.containers.libraries import reporting_damage
from restride.files.entry import Contents, TensorEntry
from restride.support.texts import excerpt

_EXPECTED = "a .npz file"


def contains_npy(path: Path) -> bool:
    """Return whether a zip archive has a `.npy` member, which tells a `.npz` from a PyTorch file."""
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(".npy") for name in archive.namelist())


def read(path: Path) -> Contents:
    """List the arrays of an archive.

    The entries share one open archive, since opening it parses its whole directory. It closes when they are collected.
    """
    with reporting_damage(path, _EXPECTED):
        archive = zipfile.ZipFile(path)
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        if archive.filelist and not members:
            raise ValueError("none of its members is a .npy")
        entries = [_make_entry(archive, member, path) for member in members]
    return Contents({entry.name: entry for entry in entries}, is_single_tensor=False)


def _make_entry(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> TensorEntry:
    name = member.filename.removesuffix(".npy")
    try:
        with archive.open(member) as file:
            entry = npy.read_entry(file, member.file_size, path / excerpt(member.filename))
    except Error as error:  # One unreadable member, such as an array of objects, must not block the others.
        return TensorEntry.unreadable(path, name, "unreadable", str(error), nbytes=member.file_size)
    fetch = functools.partial(_extract_bytes, archive, path, member, entry.start, entry.nbytes)
    return replace(entry, path=path, name=name, fetch=fetch)


def _extract_bytes(archive: zipfile.ZipFile, path: Path, member: zipfile.ZipInfo, start: int, nbytes: int) -> Array:
    with reporting_damage(path, _EXPECTED):
        return np.frombuffer(archive.read(member), np.uint8, count=nbytes, offset=start)
