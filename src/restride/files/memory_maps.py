"""Memory-mapping part of a file as an array of bytes, so that a tensor of any size needs no private memory."""

from __future__ import annotations

import errno
import mmap
import os
import shutil
from pathlib import Path
from typing import IO

import numpy as np

from restride.arrays import Array
from restride.files.truncation import truncation_error, watch


def map_bytes(file: IO[bytes], start: int, nbytes: int, *, writable: bool = False) -> Array:
    """Map `nbytes` of the file from `start`. The mapping lasts as long as the returned array."""
    if not nbytes:
        return np.empty(0, np.uint8)
    misalignment = start % mmap.ALLOCATIONGRANULARITY
    access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
    try:
        mapping = mmap.mmap(file.fileno(), misalignment + nbytes, access=access, offset=start - misalignment)
    except ValueError:
        raise truncation_error(file.name) from None
    watch(file, mapping)
    return np.ndarray(nbytes, np.uint8, mapping, misalignment)


def release(array: Array | None) -> None:
    """Drop the pages of an array from `map_bytes` from this process's resident set. They stay in the page cache."""
    if array is not None and isinstance(array.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        array.base.madvise(mmap.MADV_DONTNEED)


def reserve(file: IO[bytes], nbytes: int) -> None:
    """Extend the file with zeros to `nbytes`, and allocate its disk space now.

    If the disk filled up later, during a write through a mapping, the process would be killed.
    """
    file.flush()
    free_bytes = shutil.disk_usage(Path(file.name).parent).free
    if free_bytes < nbytes:
        raise OSError(errno.ENOSPC, f"It needs {nbytes} bytes, and the disk has {free_bytes} free")
    try:
        if nbytes and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, nbytes)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # Some file systems, such as ZFS, cannot preallocate.
            raise
    file.truncate(nbytes)
