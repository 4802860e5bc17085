"""NumPy's `.npz`: a zip of `NAME.npy` files, perhaps deflated."""

from __future__ import annotations

import functools
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from restride.arrays import Array
from restride.errors import Error
from restride.files.containers import npy
from restride.files.containers.libraries import blaming
from restride.files.entry import Contents, TensorEntry
from restride.support.texts import excerpt

_WHAT = "a .npz file"


def is_one(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(".npy") for name in archive.namelist())


def read(path: Path) -> Contents:
    """The entries share one open archive, since opening it parses its whole directory. It closes when they are gone."""
    with blaming(path, _WHAT):
        archive = zipfile.ZipFile(path)
        members = [each for each in archive.infolist() if each.filename.endswith(".npy")]
        if archive.filelist and not members:
            raise ValueError("none of its members is a .npy")
        entries = [_entry(archive, member, path) for member in members]
    return Contents({entry.name: entry for entry in entries}, is_single_tensor=False)


def _entry(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> TensorEntry:
    name = member.filename.removesuffix(".npy")
    try:
        with archive.open(member) as file:
            entry = npy.entry_of(file, member.file_size, path / excerpt(member.filename))
    except Error as error:  # as for an array of objects, which need not stand in the way of the others
        return TensorEntry(path, name, 0, member.file_size, "unreadable", shape=(), refusal=str(error))
    return replace(
        entry, path=path, name=name, fetch=functools.partial(_bytes, archive, path, member, entry.start, entry.nbytes)
    )


def _bytes(archive: zipfile.ZipFile, path: Path, member: zipfile.ZipInfo, start: int, nbytes: int) -> Array:
    with blaming(path, _WHAT):
        return np.frombuffer(archive.read(member), np.uint8, nbytes, start)
