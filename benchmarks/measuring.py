"""How everything here is timed, and the plain copy that is the speed limit."""

import ctypes
import functools
import math
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import restride as rs


class Row(NamedTuple):
    """Times are in seconds."""

    case: str
    own: float
    peers: dict[str, float]
    copy: float | None = None


def aligned(nbytes):
    return rs.empty(rs.Layout(nbytes, dtype="u8")).data


def race(case, contenders, *, rounds=3, seconds=0.04, rest=0.02):
    """`contenders` are `(name, run)`. They take turns, so a slow spell hits them alike, and keep their best median.

    A peer whose first run is long, and far behind another's, is not run again.
    """
    first = {name: _median(run, 0) for name, run in contenders}
    hopeless = max(0.1, 4 * min((t for name, t in first.items() if name not in ("restride", "copy")), default=0))
    best = {name: t for name, t in first.items() if t > hopeless and name not in ("restride", "copy")}
    for name, run in rounds * [each for each in contenders if each[0] not in best]:
        time.sleep(rest)  # for the last contender's threads to stop spinning
        _median(run, seconds / 2)  # and for the caches to take this one's buffers back
        best[name] = min(best.get(name, math.inf), _median(run, seconds))
    own, copy = best.pop("restride"), best.pop("copy", None)
    return Row(case, own, best, copy)


def _median(run, seconds):
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def copies(traffic):
    """Contenders that read and write as many bytes with no reordering, with and without non-temporal stores."""
    x, y = aligned(traffic // 2), aligned(traffic // 2)
    x[:] = y[:] = 1
    if copy_library() is None:
        return [("copy", lambda: np.copyto(y, x))]
    arguments = (
        ctypes.c_void_p(y.ctypes.data),
        ctypes.c_void_p(x.ctypes.data),
        ctypes.c_size_t(len(x)),
        rs.get_threads(),
    )
    return [("copy", lambda s=stream, keep=(x, y): copy_library().copy(*arguments, s)) for stream in (0, 1)]


@functools.cache
def copy_library():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("copy.c"), f"{folder}/limit.so"
        try:
            subprocess.run(["cc", "-O2", "-fopenmp", "-shared", "-fPIC", source, "-o", library], check=True)
        except (OSError, subprocess.CalledProcessError):
            return None
        return ctypes.CDLL(library)
