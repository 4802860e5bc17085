"""Buffers that turn a stray access into a crash."""

import ctypes
import mmap

import numpy as np

PAGE = mmap.PAGESIZE
_libc = ctypes.CDLL(None, use_errno=True)


def pages(count):
    """Of zero bytes."""
    return np.frombuffer(mmap.mmap(-1, count * PAGE), np.uint8)


def forbid(whole_pages):
    if _libc.mprotect(ctypes.c_void_p(whole_pages.ctypes.data), ctypes.c_size_t(whole_pages.nbytes), 0):
        raise OSError(ctypes.get_errno(), "mprotect")


def guarded(nbytes, rng, placement=None):
    """Random bytes between two unreadable pages: hard against the first, hard against the second, or misaligned."""
    body = -(-(nbytes + 64) // PAGE) * PAGE
    whole = pages(body // PAGE + 2)
    forbid(whole[:PAGE]), forbid(whole[-PAGE:])
    placement = placement or rng.choice(["start", "end", "misaligned"])
    start = PAGE + {"start": 0, "end": body - nbytes, "misaligned": rng.randrange(1, 64)}[placement]
    inside = whole[PAGE : PAGE + body]
    inside[:] = np.frombuffer(rng.randbytes(body), np.uint8)
    return whole[start : start + nbytes], inside
