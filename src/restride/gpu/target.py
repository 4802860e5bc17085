"""The GPU that a kernel is written for."""

from __future__ import annotations

from typing import NamedTuple


class Target(NamedTuple):
    """By Triton's names: ("cuda", 90) or ("hip", "gfx942"). With none, it is the interpreter or any GPU."""

    backend: str = ""
    architecture: int | str = 0

    @staticmethod
    def named(device: str) -> Target:
        """From "sm_90" or "gfx942"."""
        return Target("hip", device) if device.startswith("gfx") else Target("cuda", int(device.removeprefix("sm_")))

    @property
    def warp(self) -> int:
        """Threads. AMD's server GPUs have twice as many as all others."""
        return 64 if str(self.architecture).startswith("gfx9") else 32

    @property
    def oldest_triton(self) -> tuple[int, int]:
        """From sm_100 on, the ptxas of Triton 3.6 fuses multiplies with adds when told not to, which changes bits."""
        is_blackwell_or_later = self.backend == "cuda" and int(self.architecture) >= 100
        return (3, 7) if is_blackwell_or_later else (3, 6)

    @property
    def casts_small_floats(self) -> bool:
        """To bf16, and to and from the OCP's f8. On an H100 those rounded all f32 but NaN as torch does."""
        return self.backend == "cuda" and int(self.architecture) >= 90
