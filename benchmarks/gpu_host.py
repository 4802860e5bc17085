"""What a call on a GPU costs the host, with the launch itself stubbed out. It needs Triton, and no GPU.

The tensors are the CPU's, passing for a GPU's. So a result comes from the CPU's allocator, which is told to keep its
memory as torch's allocator for a GPU does.

Each operation is first called on `WARM_UP` sizes. Then `TIMED` other sizes get one call each, and every call is timed.
The table has the median and the 99th percentile of those, and the median of calls that repeat one size. It also counts
the timed calls that were planned in Python, and the kernels that all the sizes needed.
"""

import ctypes
import os
import random
import time

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch

import restride as rs
from restride.arrays import torch_tensors
from restride.gpu.compiler import Interpreter
from restride.runtime.cache import plans

SIZES = range(1, 4097)
WARM_UP = 500
TIMED = 2000
WIDTH = 1024
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # options of glibc's malloc


def cases():
    """Return, for each name, a function from a size to a call and its arguments."""
    x = torch.empty(SIZES.stop, WIDTH, dtype=torch.bfloat16)
    y = torch.empty(SIZES.stop, WIDTH)
    cache = torch.empty(8192, WIDTH, dtype=torch.bfloat16)
    slots = torch.arange(SIZES.stop)

    def per_token(rows):
        return rs.quantize(rows, "fp8", group_shape=(1, -1))

    def heads_first(rows):
        return rs.rearrange(rows, "s (h d) -> h s d", h=8)

    return {
        "reorder(x, out=y)": lambda n: (lambda src, dst: rs.reorder(src, out=dst), x[:n], y[:n]),
        "reorder(x, 'aB16b')": lambda n: (rs.reorder, x[:n], "aB16b"),
        "ascontiguous(x.T)": lambda n: (rs.ascontiguous, x[:n].T),
        "softmax(x)": lambda n: (rs.softmax, x[:n]),
        "softmax(x), new row length": lambda n: (rs.softmax, x.view(-1)[: 32 * n].view(32, n)),
        "quantize, fp8 per token": lambda n: (per_token, x[:n]),
        "quantize(x, 'mxfp8')": lambda n: (rs.quantize, x[:n], "mxfp8"),
        "dequantize, fp8 per token": lambda n: (rs.dequantize, per_token(x[:n])),
        "take(cache, slots)": lambda n: (rs.take, cache, slots[:n]),
        "put(cache, slots, x)": lambda n: (rs.put, cache, slots[:n], x[:n]),
        "concatenate([x, x])": lambda n: (rs.concatenate, [x[:n], x[: n // 2]]),
        "rearrange, heads first": lambda n: (heads_first, x[:n]),
        "for scale, torch.empty_like(x)": lambda n: (torch.empty_like, x[:n]),
    }


def microseconds(case, sizes):
    """Return the time of one call on each size, which includes freeing its result."""
    times = []
    for size in sizes:
        function, *arguments = case(size)
        start = time.perf_counter_ns()
        function(*arguments)
        times.append((time.perf_counter_ns() - start) / 1000)
    return times


def main():
    kernels = set()

    def launcher(device, kernel):
        kernels.add(kernel)
        return lambda *arguments: None

    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(M_TRIM_THRESHOLD, 1 << 30)
        mallopt(M_MMAP_MAX, 0)
    torch_tensors.TORCH = torch_tensors.torch_library("cpu:0")
    Interpreter.launcher = launcher
    sizes = random.Random(0).sample(SIZES, WARM_UP + TIMED)
    print(f"{'microseconds':32} {'new size':>8} {'p99':>8} {'repeated':>8} {'planned':>8} {'kernels':>8}")
    for name, case in cases().items():
        plans.forget()
        kernels.clear()
        microseconds(case, sizes[:WARM_UP])
        misses = plans.misses
        median, p99 = np.percentile(microseconds(case, sizes[WARM_UP:]), [50, 99])
        planned = plans.misses - misses
        repeated = np.median(microseconds(case, sizes[:1] * TIMED))
        print(f"{name:32} {median:8.1f} {p99:8.1f} {repeated:8.1f} {planned:8} {len(kernels):8}")


if __name__ == "__main__":
    main()
