"""A problem, planned for a GPU. It runs on the current stream of its operands' device, and never waits for it."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from restride.arithmetic.constants import CONSTANTS
from restride.arrays import Buffer
from restride.arrays.buffer import LIBRARY, Fields, check_aligned
from restride.errors import LayoutError
from restride.gpu import compiler
from restride.gpu.compiler import Device, Start
from restride.gpu.emit.kernels import Kernel, written
from restride.gpu.plan.grids import WIDEST
from restride.gpu.plan.planner import Planner
from restride.gpu.target import Target
from restride.layout import Layout
from restride.layout.overlap import share_memory
from restride.problem import Problem

_shares = functools.lru_cache(256)(share_memory)  # as operands that interleave are asked at every call
_LAUNCH_BYTES = 8 << 10  # an estimate of the Python objects that describe one launch
_WORDS = struct.Struct(f"={CONSTANTS.size // 8}q").unpack


class _Ready(NamedTuple):
    """A launch with its kernel loaded. See `Parameters` for the rest."""

    start: Start
    arrays: list[int]
    words: list[int]
    numbers: list[int]


class GpuExecutable:
    """`device` is one of this machine's, or a target that is only compiled for."""

    def __init__(self, problem: Problem, device: str, resident: tuple[str, ...] = ()) -> None:
        planned, (outputs, _, _) = Planner(problem, resident), problem.signature
        self.problem, self.launches, self._scratch_bytes = problem, planned.launches, planned.scratch_bytes
        self._layouts = [*problem.signature.arrays.values(), *[Layout._strided((), problem.working)] * len(resident)]
        self._extents = [layout._extent for layout in self._layouts]
        self._pairs = [  # each output with each later array, and whether they may be one
            (output, k, problem.works_in_place and layout._coincides(self._layouts[output]))
            for k, layout in enumerate(self._layouts)
            for output in range(min(k, len(outputs)))
        ]
        self._name, self._ready = device, dict[tuple[object, ...], tuple[Device, list[_Ready]]]()
        self._target = Target.named(device) if device.startswith(("sm_", "gfx")) else None
        if self._target and not compiler.is_interpreted():
            self.source("ptx" if self._target.backend == "cuda" else "amdgcn")

    @property
    def nbytes(self) -> int:
        return _LAUNCH_BYTES * (1 + len(self.launches))

    def attempt(self, constants: bytes, buffers: tuple[Fields, ...], fresh: int) -> int:
        extents = self._extents
        addresses = [fresh] if len(buffers) < len(extents) else []
        made = len(addresses)
        for buffer in buffers:
            address, start, (low, end) = buffer[0], buffer[1], extents[len(addresses)]
            if not (0 < start <= address + low and address + end <= start + buffer[2]):
                return 1
            addresses.append(address)
        for output, k, may_be_one in self._pairs:
            if output >= made:
                distance = addresses[k] - addresses[output]
                (low, end), (other_low, other_end) = extents[k], extents[output]
                is_near = distance + low < other_end and other_low < distance + end and (distance or not may_be_one)
                if is_near and _shares(self._layouts[output], self._layouts[k], distance):
                    return 1
        self._launch(constants, addresses, buffers[0][LIBRARY].device)
        return 0

    def run(self, constants: bytes, buffers: tuple[Buffer, ...]) -> None:
        self._launch(constants, [buffer.address for buffer in buffers], buffers[0].library.device)

    def _launch(self, constants: bytes, addresses: list[int], name: str) -> None:
        key = name, *[address % WIDEST for address in addresses]
        device, ready = self._ready.get(key) or self._ready.setdefault(key, self._loaded(name, addresses))
        if not device.is_current():
            with device.entered():
                return self._launch(constants, addresses, name)
        if self._scratch_bytes:
            scratch = device.scratch(self._scratch_bytes)
            addresses.append(scratch.data_ptr())
        stream, known = device.stream(), _WORDS(constants)
        for start, arrays, words, numbers in ready:
            start(*[addresses[k] for k in arrays], *[known[k] for k in words], *numbers, stream=stream)
        return None

    def _loaded(self, name: str, addresses: Sequence[int]) -> tuple[Device, list[_Ready]]:
        device, ready = compiler.device_named(name), []
        alignments = [*[(address | WIDEST) & -(address | WIDEST) for address in addresses], WIDEST]
        for launch in self.launches:
            for access in (each for each in launch.grid.accesses.values() if 0 <= each.array < len(addresses)):
                check_aligned(addresses[access.array], access.dtype.itemsize)
        for launch in self.launches:
            kernel, parameters = written(launch, device.target, alignments)
            ready.append(_Ready(device.start(kernel, launch.grid.programs), *parameters))
        return device, ready

    def kernels(self, target: Target) -> list[Kernel]:
        """Each launch's, for aligned buffers."""
        return [written(launch, target, [WIDEST] * (len(self._layouts) + 1))[0] for launch in self.launches]

    def describe(self) -> list[str]:
        device = self._name if self._target else "interpreter" if compiler.is_interpreted() else "cuda"
        return [f"device: {device}", *([*map(str, self.launches)] or ["nothing to do"])]

    def source(self, stage: str) -> list[str]:
        if stage not in ("triton", "ptx", "amdgcn"):
            raise LayoutError(f"The stages of a plan for a GPU are 'triton', 'ptx' and 'amdgcn', not {stage!r}.")
        target = self._target or compiler.target_of(self._name)
        if stage == "triton":
            return [kernel.text for kernel in self.kernels(target)]
        if not target.backend:
            raise LayoutError(f"There is no GPU here to compile {stage} for. Plan with device='sm_90' or 'gfx942'.")
        if (stage == "ptx") != (target.backend == "cuda"):
            raise LayoutError(f"This GPU has no {stage}: 'ptx' is NVIDIA's, and 'amdgcn' is AMD's. Ask for the other.")
        return [str(compiler.compiled(kernel, target).asm[stage]) for kernel in self.kernels(target)]

    def report(self, origin: str, seconds: float, device: str) -> list[str]:
        return [", ".join(dict.fromkeys(each.strategy for each in self.launches)) or "nothing", f"queued on {device}"]
