"""The CPU that code is compiled for, and what the planner needs to know about it."""

from __future__ import annotations

import ctypes
import functools
import sys
from dataclasses import dataclass
from pathlib import Path

from restride.cpu.plan.machine import Machine
from restride.support.forks import unforked

_KIB, _MIB = 1 << 10, 1 << 20

# Server chips report a last cache that is split into slices or shared with other tenants. One program gets far less.
_MAX_LAST_CACHE = 32 * _MIB


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str = ""  # LLVM's spelling: "+avx2,-avx512f"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def name(self) -> str:
        """What tunings are filed under. It leaves out the features, whose list changes with LLVM's version."""
        return f"{self.triple.partition('-')[0]} {self.cpu} {8 * self.vector_bytes}-bit"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def converts_f16(self) -> bool:
        return self.is_arm or self.has("f16c")

    @property
    def fuses(self) -> bool:
        return self.is_arm or self.has("fma")

    @property
    def masks_stores(self) -> bool:
        """Quickly, and at every width. AVX2's are microcoded on AMD."""
        return self.has("avx512bw")

    @property
    def permutes_bytes(self) -> bool:
        """Across two whole registers, by indices that are known only at run time."""
        return self.has("avx512vbmi")

    @property
    def scales_floats(self) -> bool:
        """By a power of two that is given as a float, as an exponential wants."""
        return self.has("avx512dq")

    @property
    def table_entries(self) -> int:
        """Of the largest table of bytes that is quick to look up in registers."""
        return 256 if self.has("avx2") else 16 if self.is_arm or self.has("ssse3") else 0

    @property
    def rounds_floats(self) -> bool:
        return self.is_arm or self.has("sse4.1")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx2") else 16


@functools.cache
def host() -> Target:
    with unforked:
        import llvmlite.binding as llvm

        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # on some systems LLVM knows only the CPU's name, which then implies its features
            features = ""
        return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@functools.cache
def machine_for(target: Target) -> Machine:
    """The target's vectors with this computer's caches."""
    sizes = _darwin_caches() if sys.platform == "darwin" else _linux_caches()
    l2 = min(sizes.get(2, 512 * _KIB), 2 * _MIB)
    last = sizes[max(sizes)] if sizes else 16 * _MIB
    abilities = target.is_x86, target.permutes_bytes, target.table_entries
    return Machine(target.vector_bytes, l2, min(last, _MAX_LAST_CACHE), *abilities)


def _linux_caches() -> dict[int, int]:
    """Bytes by level. Empty where the system does not tell."""
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, size = ((folder / name).read_text().strip() for name in ("level", "size"))
            sizes[int(level)] = int(size.removesuffix("K")) * _KIB
        except (OSError, ValueError):
            continue
    return {level: size for level, size in sizes.items() if level > 1 and size}


def _darwin_caches() -> dict[int, int]:
    sizes = {}
    for level in (2, 3):
        size, length = ctypes.c_int64(), ctypes.c_size_t(8)
        name = f"hw.l{level}cachesize".encode()
        ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(size), ctypes.byref(length), None, ctypes.c_size_t(0))
        if size.value:
            sizes[level] = size.value
    return sizes
