"""What the runtime asks of a back end, and which back end serves which device."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Protocol

from restride.arrays import Buffer
from restride.arrays.buffer import Fields
from restride.cpu.executable import tuned
from restride.errors import LayoutError
from restride.problem import Problem
from restride.support.forks import unforked


class Executable(Protocol):
    """A problem, planned and compiled. A run takes its constants, and a buffer for each of the signature's arrays."""

    problem: Problem

    @property
    def nbytes(self) -> int:
        """An estimate of the memory that it holds, apart from compiled code, which executables share."""

    @property
    def attempt(self) -> Callable[[bytes, tuple[Fields, ...], int], int]:
        """Like `run`, but on buffers that nobody has checked. It answers 0, or else writes nothing.

        If the first output was just allocated, its buffer is left out, and its address is the last argument.
        It must decline if a buffer is too short or an output overlaps another buffer, and it may decline anything.
        """

    def run(self, constants: bytes, buffers: tuple[Buffer, ...]) -> None: ...

    def describe(self) -> list[str]:
        """The lines that `print(plan)` shows."""

    def source(self, stage: str) -> list[str]: ...

    def report(self, origin: str, seconds: float, device: str) -> list[str]:
        """What `RESTRIDE_VERBOSE` says of a run, given where its plan came from and how long it took."""


def executable_on(problem: Problem, device: str, resident: tuple[str, ...] = (), sharers: int = 1) -> Executable:
    """`resident` names single numbers that only the device knows. Their buffers follow those of the signature.

    `sharers` is how many problems of this size make up the whole call, and so share the caches.
    """
    if device == "cpu":
        return tuned(problem, sharers)
    with unforked:
        from restride.gpu.executable import GpuExecutable

    return GpuExecutable(problem, device, resident)


def serves(planned: str, device: str, *, is_torch: bool) -> bool:
    """A plan for "cuda" serves every GPU, and in Triton's interpreter torch's CPU tensors too."""
    if planned.startswith(("sm_", "gfx")):
        raise LayoutError(f"A plan for {planned} is only there to be read. To run one, plan with device='cuda'.")
    if planned in (device, "cpu"):
        return planned == device
    with unforked:
        from restride.gpu.compiler import is_interpreted

    return (device != "cpu" and planned == "cuda") or (is_interpreted() and is_torch)


def checked_device(device: object) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?|sm_[0-9]{2,3}|gfx[0-9a-f]{3,4}", str(device)):
        raise LayoutError(
            f"There is no back end for the device {device!r}. Use 'cpu', or 'cuda' for NVIDIA and AMD; or to compile "
            "with no GPU, a target such as 'sm_90' or 'gfx942'."
        )
    return str(device)
