"""Surviving a mapped file that another program cuts short.

Touching a page past the new end raises SIGBUS, in whichever thread or native loop did it. A handler from `signal` would
run only once that loop had returned, which it never does. So ours is a C callback. It puts zeros in the place of the
mappings, the loop runs on over those, and `check_intact` then raises before the result is shown or kept.

A signal belongs to the whole process, so only the command line does this. `load` maps nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import signal
import weakref
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from restride.errors import FileError

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs
_MOST_FAULTS = 4096  # each thread may fault once. One that keeps faulting is not in our mappings.
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int)


class _File(NamedTuple):
    name: str
    descriptor: int  # A duplicate of the reader's, since the name may pass to another file.
    before: os.stat_result
    mappings: weakref.WeakSet[mmap.mmap]


class _Watch:
    def __init__(self) -> None:
        self.files: dict[tuple[int, int], _File] = {}  # The key is the device and the inode.
        self.addresses = weakref.WeakKeyDictionary[mmap.mmap, int]()
        self.faults = 0
        self.libc = libc = ctypes.CDLL(None)
        libc.signal.argtypes, libc.signal.restype = [ctypes.c_int, ctypes.c_void_p], ctypes.c_void_p
        libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]

    def on_fault(self, number: int) -> None:
        self.faults += 1
        if self.faults > _MOST_FAULTS:
            self.libc.signal(number, None)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        for mapping, address in list(self.addresses.items()):
            # Zeros that can only be read take no memory, however large the file was.
            access = mmap.PROT_READ | (0 if memoryview(mapping).readonly else mmap.PROT_WRITE)
            self.libc.mmap(address, len(mapping), access, flags, -1, 0)

    def check(self) -> None:
        """Raise if a file was cut short. Then close the files that are no longer mapped, so descriptors stay few."""
        for name, descriptor, before, _ in self.files.values():
            now = os.fstat(descriptor)
            if now.st_size < before.st_size or (self.faults and now.st_mtime_ns != before.st_mtime_ns):
                raise cut_short(name)
        if self.faults:
            names = " or ".join(file.name for file in self.files.values())
            raise FileError(f"Part of {names} could not be read. Check its disk, and try again.")
        for key in [key for key, file in self.files.items() if not file.mappings]:
            os.close(self.files.pop(key).descriptor)


_watches: list[_Watch] = []


@contextlib.contextmanager
def surviving_truncation() -> Iterator[None]:
    if not hasattr(signal, "SIGBUS"):  # Windows lets nobody cut a mapped file short
        yield
        return
    _watches.append(watching := _Watch())
    handler = _Handler(watching.on_fault)
    usual = watching.libc.signal(signal.SIGBUS, handler)
    try:
        yield
    finally:
        watching.libc.signal(signal.SIGBUS, usual)
        _watches.remove(watching)
        for file in watching.files.values():
            os.close(file.descriptor)


def watch(file: IO[bytes], mapping: mmap.mmap) -> None:
    for watching in _watches:
        status = os.fstat(file.fileno())
        if (key := (status.st_dev, status.st_ino)) not in watching.files:
            watching.check()
            watching.files[key] = _File(file.name, os.dup(file.fileno()), status, weakref.WeakSet())
        watching.files[key].mappings.add(mapping)
        watching.addresses[mapping] = np.frombuffer(mapping, np.uint8).ctypes.data


def check_intact() -> None:
    """Raise unless all that was read from mapped files was in them. A cut within a page gives zeros, and no fault."""
    for watching in _watches:
        watching.check()


def cut_short(name: object) -> FileError:
    return FileError(f"{name} was cut short while it was being read. Try again once no other program is writing it.")
