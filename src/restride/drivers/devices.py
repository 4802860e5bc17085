"""What checking and timing on a GPU need of torch."""

from __future__ import annotations

import importlib
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from restride.arrays import Array
from restride.errors import Error
from restride.support.forks import unforked
from restride.tuning import timing

_REPEATS = 25


def torch_for(device: str) -> tuple[Any, str]:
    """torch, and where the device's tensors lie: on the CPU, if its kernels are interpreted."""
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise Error(f"The device {device} needs a GPU build of torch.") from None
    with unforked:
        from restride.gpu.compiler import is_interpreted

    if not (is_interpreted() or torch.cuda.is_available()):
        raise Error("torch finds no GPU. To check the kernels without one, set TRITON_INTERPRET=1.")
    return torch, "cpu" if is_interpreted() else device


def uploaded(buffers: Sequence[Array], device: str) -> list[Any]:
    torch, home = torch_for(device)
    tensors = {id(buffer): torch.from_numpy(buffer).to(home) for buffer in buffers}
    return [tensors[id(buffer)] for buffer in buffers]


def race(contenders: Mapping[str, timing.Run], device: str) -> dict[str, float]:
    """Each one's median, by device events. Clearing the cache before each run also gives the host time to queue it."""
    torch, home = torch_for(device)
    if home == "cpu":
        return timing.race(contenders, 0, 1)
    with torch.cuda.device(device):
        flush, medians = torch.empty(512 << 20, dtype=torch.uint8, device=device), {}
        for name, run in contenders.items():
            run()
            events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPEATS)]
            for start, end in events:
                flush.zero_()
                start.record()
                run()
                end.record()
            torch.cuda.synchronize()
            medians[name] = statistics.median(start.elapsed_time(end) for start, end in events) / 1e3
    return medians
