"""Passes, planned for a GPU. They run on the current stream of their operands' device, and nothing waits for it."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from restride.arithmetic.constants import CONSTANTS
from restride.arrays.buffer import ADDRESS, LIBRARY, Fields, check_aligned
from restride.errors import LayoutError
from restride.gpu import compiler
from restride.gpu.compiler import Device, Start
from restride.gpu.emit.kernels import Kernel, written
from restride.gpu.plan.grids import WIDEST
from restride.gpu.plan.planner import plan_launches
from restride.gpu.target import Target
from restride.ir.passes import TEMPORARY, Pass

_LAUNCH_BYTES = 8 << 10  # an estimate of the Python objects that describe one launch
_WORDS = struct.Struct(f"={CONSTANTS.size // 8}q").unpack


class _Ready(NamedTuple):
    """A launch with its kernel loaded. See `Parameters` for the rest."""

    start: Start
    arrays: list[int]
    words: list[int]
    numbers: list[int]


class GpuExecutable:
    """`device` is one of this machine's, or a target that is only compiled for. See `plan_launches` for `resident`."""

    def __init__(self, passes: Sequence[Pass], device: str, resident: Mapping[str, int]) -> None:
        self.passes = passes
        self.launches, self._scratch_bytes = plan_launches(passes, resident)
        self._name, self._ready = device, dict[tuple[object, ...], tuple[Device, list[_Ready]]]()
        self._target = Target.named(device) if device.startswith(("sm_", "gfx")) else None
        if self._target and not compiler.is_interpreted():
            self.source("ptx" if self._target.backend == "cuda" else "amdgcn")

    @property
    def nbytes(self) -> int:
        return _LAUNCH_BYTES * (1 + len(self.launches))

    def run(self, constants: bytes, buffers: Sequence[Fields]) -> None:
        self._launch(constants, [buffer[ADDRESS] for buffer in buffers], buffers[-1][LIBRARY].device)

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
        alignments = {k: (address | WIDEST) & -(address | WIDEST) for k, address in enumerate(addresses)}
        for launch in self.launches:
            for access in (each for each in launch.grid.accesses.values() if each.array >= 0):
                check_aligned(addresses[access.array], access.dtype.itemsize)
        for launch in self.launches:
            kernel, parameters = written(launch, device.target, alignments)
            arrays = [len(addresses) if array == TEMPORARY else array for array in parameters.addresses]
            ready.append(_Ready(device.start(kernel, launch.grid.programs), arrays, *parameters[1:]))
        return device, ready

    def kernels(self, target: Target) -> list[Kernel]:
        """Each launch's, for aligned buffers."""
        return [written(launch, target, {})[0] for launch in self.launches]

    def describe(self) -> list[str]:
        device = self._name if self._target else "interpreter" if compiler.is_interpreted() else "cuda"
        return [f"device: {device}", *([*map(str, self.launches)] or ["nothing to do"])]

    def source(self, stage: str) -> list[str]:
        if stage not in ("triton", "ptx", "amdgcn"):
            raise LayoutError(
                f"The stages of a plan for a GPU are 'passes', 'triton', 'ptx' and 'amdgcn', not {stage!r}."
            )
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
