"""A problem, planned for a GPU. It runs on the current stream of its operands' device, and never waits for it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from restride.arithmetic.constants import NO_CONSTANTS
from restride.arithmetic.transfer import transfer_of
from restride.arrays import Buffer
from restride.arrays.buffer import check_aligned
from restride.errors import LayoutError
from restride.gpu.grids import grids_of
from restride.gpu.launch import Launch, Memory, is_interpreted, launch_of, recipe_of
from restride.layout import Layout
from restride.problem import Problem, ReorderProblem


class GpuExecutable:
    def __init__(self, problem: Problem, resident: tuple[str, ...] = ()) -> None:
        self.problem, self.grids = problem, grids_of(problem)
        self._recipes = [recipe_of(problem, grid) for grid in self.grids]
        self._layouts = problem.signature.arrays | dict.fromkeys(resident, Layout((), dtype=problem.working))
        self._in_parts = isinstance(problem, ReorderProblem) and transfer_of(problem).dst.family == "complex"
        self.attempt: Callable[..., int] = lambda *_: 1  # the runtime's own checks are a small part of a launch

    def run(self, constants: bytes, buffers: tuple[Buffer, ...]) -> None:
        with np.errstate(all="ignore") if is_interpreted() else torch.cuda.device(buffers[0].kind.device):
            for launch in self.launches(constants, buffers):
                launch()

    def launches(self, constants: bytes, buffers: Sequence[Buffer | None]) -> Iterator[Launch]:
        """None stands for an aligned buffer, in a launch that is only to be compiled."""
        named = zip(self._layouts.items(), buffers, strict=True) if self.grids else ()
        memories = {name: self._memory(layout, buffer) for (name, layout), buffer in named}
        for grid, recipe in zip(self.grids, self._recipes, strict=True):
            yield launch_of(self.problem, grid, recipe, memories, constants)

    def _memory(self, layout: Layout, buffer: Buffer | None) -> Memory:
        width = layout.dtype.itemsize // (2 if self._in_parts and layout.dtype.family == "complex" else 1)
        low, end = layout._extent
        check_aligned(buffer.address if buffer else 0, width)
        if buffer is None:
            memory = torch.empty(end - low, dtype=torch.uint8, device="meta")
        elif buffer.kind.device != "cpu":
            memory = buffer.kind.bytes_of(buffer, low, end)
        else:  # the interpreter's
            memory = torch.frombuffer(
                (ctypes.c_char * (end - low)).from_address(buffer.address + low), dtype=torch.uint8
            )
        return Memory(memory.view(getattr(torch, f"int{8 * width}")), -low // width)

    def describe(self) -> list[str]:
        return [
            f"device: {'interpreter' if is_interpreted() else 'cuda'}",
            *([*map(str, self.grids)] or ["nothing to do"]),
        ]

    def source(self, stage: str) -> list[str]:
        if stage not in ("triton", "ptx", "amdgcn"):
            raise LayoutError(f"The stages of a plan for a GPU are 'triton', 'ptx' and 'amdgcn', not {stage!r}.")
        return [launch.source(stage) for launch in self.launches(NO_CONSTANTS, [None] * len(self._layouts))]

    def report(self, origin: str, seconds: float, device: str) -> list[str]:
        return [", ".join(dict.fromkeys(grid.strategy for grid in self.grids)) or "nothing", f"queued on {device}"]
