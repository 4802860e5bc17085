"""Uploading buffers to a GPU and timing work on it, by way of torch."""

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
_CACHE_FLUSH_BYTES = 512 << 20


def torch_for(device: str) -> tuple[Any, str]:
    """Return the torch module and the device to allocate tensors on, which is the CPU under Triton's interpreter."""
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise Error(f"The device {device} needs a GPU build of torch.") from None
    with unforked:
        from restride.gpu.compiler import is_interpreted

    if not (is_interpreted() or torch.cuda.is_available()):
        raise Error("torch finds no GPU. To check the kernels without one, set TRITON_INTERPRET=1.")
    return torch, "cpu" if is_interpreted() else device


def upload(buffers: Sequence[Array], device: str) -> list[Any]:
    """Return the buffers as tensors on the device. A buffer that is listed twice maps to a single tensor."""
    torch, tensor_device = torch_for(device)
    tensors = {id(buffer): torch.from_numpy(buffer).to(tensor_device) for buffer in buffers}
    return [tensors[id(buffer)] for buffer in buffers]


def race(contenders: Mapping[str, timing.Run], device: str) -> dict[str, float]:
    """Return each contender's median time in seconds, measured with device events.

    The cache is flushed before every run. The flush also gives the host time to queue the run.
    """
    torch, tensor_device = torch_for(device)
    if tensor_device == "cpu":
        return timing.race(contenders, seconds=0, rounds=1)
    medians = {}
    with torch.cuda.device(device):
        flush_buffer = torch.empty(_CACHE_FLUSH_BYTES, dtype=torch.uint8, device=device)
        for name, run in contenders.items():
            run()
            events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPEATS)]
            for start, end in events:
                flush_buffer.zero_()
                start.record()
                run()
                end.record()
            torch.cuda.synchronize()
            medians[name] = statistics.median(start.elapsed_time(end) for start, end in events) / 1e3
    return medians
