"""Part of a file as an array of bytes, so that a tensor of any size takes no memory of its own."""

from __future__ import annotations

import errno
import mmap
import os
import shutil
from pathlib import Path
from typing import IO

import numpy as np

from restride.arrays import Array
from restride.files.truncation import cut_short, watch


def mapped(file: IO[bytes], start: int, nbytes: int, *, writable: bool = False) -> Array:
    """The mapping lasts as long as the array."""
    if not nbytes:
        return np.empty(0, np.uint8)
    lead, access = start % mmap.ALLOCATIONGRANULARITY, mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
    try:
        mapping = mmap.mmap(file.fileno(), lead + nbytes, access=access, offset=start - lead)
    except ValueError:
        raise cut_short(file.name) from None
    watch(file, mapping)
    return np.ndarray(nbytes, np.uint8, mapping, lead)


def release(array: Array | None) -> None:
    """Leave the pages of an array that `mapped` gave to the file cache, so they do not count against this process."""
    if array is not None and isinstance(array.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        array.base.madvise(mmap.MADV_DONTNEED)


def reserve(file: IO[bytes], nbytes: int) -> None:
    """Grow the file with zeros. A disk that fills under a mapping would end the process, so the room is taken now."""
    file.flush()
    if (free := shutil.disk_usage(Path(file.name).parent).free) < nbytes:
        raise OSError(errno.ENOSPC, f"It needs {nbytes} bytes, and the disk has {free} free")
    try:
        if nbytes and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, nbytes)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # as on ZFS
            raise
    file.truncate(nbytes)
