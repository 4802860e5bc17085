"""Running passes on a GPU. Kernels are queued on the current stream of the operands' device, without waiting."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from restride.arithmetic.constants import CONSTANTS
from restride.arrays.buffer import ADDRESS, LIBRARY, Fields, check_aligned
from restride.errors import LayoutError
from restride.gpu import compiler
from restride.gpu.compiler import Device, Launcher
from restride.gpu.emit.kernels import TritonKernel, emit_kernel
from restride.gpu.plan.grids import MAX_ACCESS_BYTES
from restride.gpu.plan.planner import plan_launches
from restride.gpu.target import GpuTarget
from restride.ir.passes import NO_MEMORY, TEMPORARY, Pass

_LAUNCH_BYTES = 8 << 10  # an estimate of the Python objects that describe one launch
_unpack_words = struct.Struct(f"={CONSTANTS.size // 8}q").unpack


class _LoadedLaunch(NamedTuple):
    """A launch whose kernel is loaded on a device. `KernelParameters` explains the last three fields."""

    launcher: Launcher
    arrays: list[int]
    words: list[int]
    numbers: list[int]


class GpuExecutable:
    """The launches of a list of passes, with their kernels for each device and each alignment of the arrays.

    `device` is a GPU of this machine, or a target such as "sm_90" that is only compiled for. `plan_launches` explains
    `resident`.
    """

    def __init__(self, passes: Sequence[Pass], device: str, resident: Mapping[str, int]) -> None:
        self.passes = passes
        self.launches, self._scratch_bytes = plan_launches(passes, resident)
        self._device_name = device
        self._loaded: dict[tuple[object, ...], tuple[Device, list[_LoadedLaunch]]] = {}
        self._target = GpuTarget.named(device) if device.startswith(("sm_", "gfx")) else None
        if self._target and not compiler.is_interpreted():
            self.source("ptx" if self._target.backend == "cuda" else "amdgcn")  # Report any compiler error now.

    @property
    def nbytes(self) -> int:
        return _LAUNCH_BYTES * (1 + len(self.launches))

    def run(self, constants: bytes, buffers: Sequence[Fields]) -> None:
        self._launch(constants, [buffer[ADDRESS] for buffer in buffers], buffers[-1][LIBRARY].device)

    def _launch(self, constants: bytes, addresses: list[int], device_name: str) -> None:
        key = device_name, *[address % MAX_ACCESS_BYTES for address in addresses]
        loaded = self._loaded.get(key)
        if loaded is None:
            loaded = self._loaded.setdefault(key, self._load(device_name, addresses))
        device, launches = loaded
        if not device.is_current():
            with device.entered():
                self._launch(constants, addresses, device_name)
            return
        if self._scratch_bytes:
            scratch = device.scratch(self._scratch_bytes)
            addresses.append(scratch.data_ptr())
        stream = device.stream()
        constant_words = _unpack_words(constants)
        for launcher, arrays, words, numbers in launches:
            launcher(*[addresses[k] for k in arrays], *[constant_words[k] for k in words], *numbers, stream=stream)

    def _load(self, device_name: str, addresses: Sequence[int]) -> tuple[Device, list[_LoadedLaunch]]:
        """Check the addresses, and compile and load the kernels that are specialised on their alignment."""
        device = compiler.device_named(device_name)
        for launch in self.launches:
            for access in launch.grid.accesses.values():
                if access.array not in (NO_MEMORY, TEMPORARY):
                    check_aligned(addresses[access.array], access.dtype.itemsize)
        alignments = {array: math.gcd(address, MAX_ACCESS_BYTES) for array, address in enumerate(addresses)}
        scratch_array = len(addresses)  # `_launch` appends the scratch memory's address.
        loaded = []
        for launch in self.launches:
            kernel, parameters = emit_kernel(launch, device.target, alignments)
            launcher = device.launcher(kernel, launch.grid.programs)
            arrays = [scratch_array if array == TEMPORARY else array for array in parameters.addresses]
            loaded.append(_LoadedLaunch(launcher, arrays, parameters.words, parameters.numbers))
        return device, loaded

    def kernels(self, target: GpuTarget) -> list[TritonKernel]:
        """Return each launch's kernel for fully aligned buffers."""
        return [emit_kernel(launch, target, {})[0] for launch in self.launches]

    def describe(self) -> list[str]:
        if self._target:
            device = self._device_name
        elif compiler.is_interpreted():
            device = "interpreter"
        else:
            device = "cuda"
        lines = [str(launch) for launch in self.launches] or ["nothing to do"]
        return [f"device: {device}", *lines]

    def source(self, stage: str) -> list[str]:
        if stage not in ("triton", "ptx", "amdgcn"):
            raise LayoutError(
                f"The stages of a plan for a GPU are 'passes', 'triton', 'ptx' and 'amdgcn', not {stage!r}."
            )
        target = self._target or compiler.target_of(self._device_name)
        if stage == "triton":
            return [kernel.text for kernel in self.kernels(target)]
        if not target.backend:
            raise LayoutError(f"There is no GPU here to compile {stage} for. Plan with device='sm_90' or 'gfx942'.")
        if (stage == "ptx") != (target.backend == "cuda"):
            raise LayoutError(f"This GPU has no {stage}: 'ptx' is NVIDIA's, and 'amdgcn' is AMD's. Ask for the other.")
        return [str(compiler.compiled(kernel, target).asm[stage]) for kernel in self.kernels(target)]

    def report(self, origin: str, seconds: float, device: str) -> list[str]:
        strategies = dict.fromkeys(launch.strategy for launch in self.launches)
        return [", ".join(strategies) or "nothing", f"queued on {device}"]
