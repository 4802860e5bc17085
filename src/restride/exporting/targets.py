"""The systems and CPUs that an export can be compiled for.

LLVM ends the process when it is given a CPU that it does not know, so only names from these tables reach it.

>>> target_for("aarch64-linux-gnu", "cortex-a55")[0]
Target(triple='aarch64-unknown-linux-gnu', cpu='cortex-a55', features='+neon')
"""

from __future__ import annotations

import re
from typing import NamedTuple

from restride.cpu.plan.machine import Machine
from restride.cpu.target import Target, host, machine_for
from restride.errors import LayoutError, Option

NATIVE = "native"

_KIB = 1 << 10
_MIB = 1 << 20


class _CpuModel(NamedTuple):
    """`features` are those that the emitters ask about. The cache sizes are typical, and affect only the speed."""

    features: str
    l2_bytes: int = 512 * _KIB
    last_cache_bytes: int = 32 * _MIB


_V2 = "+ssse3,+sse4.1"
_V3 = f"{_V2},+avx2,+fma,+f16c"
_V4 = f"{_V3},+avx512f,+avx512bw,+avx512dq,+avx512vl"
_VBMI = f"{_V4},+avx512vbmi"
_BF16 = f"{_VBMI},+avx512bf16"

# The first CPU of each architecture is its default.
CPUS = {
    "x86_64": {
        "x86-64-v3": _CpuModel(_V3),
        "x86-64": _CpuModel("", 256 * _KIB, 8 * _MIB),
        "x86-64-v2": _CpuModel(_V2, 256 * _KIB, 8 * _MIB),
        "x86-64-v4": _CpuModel(_V4, _MIB),
        "nehalem": _CpuModel(_V2, 256 * _KIB, 8 * _MIB),
        **dict.fromkeys(["haswell", "broadwell", "skylake"], _CpuModel(_V3, 256 * _KIB, 8 * _MIB)),
        "alderlake": _CpuModel(_V3, _MIB),
        **dict.fromkeys(["skylake-avx512", "cascadelake"], _CpuModel(_V4, _MIB)),
        "icelake-server": _CpuModel(_VBMI, _MIB),
        "sapphirerapids": _CpuModel(_BF16, 2 * _MIB),
        **dict.fromkeys(["znver1", "znver2", "znver3"], _CpuModel(_V3)),
        **dict.fromkeys(["znver4", "znver5"], _CpuModel(_BF16, _MIB)),
    },
    "aarch64": {
        "generic": _CpuModel("+neon", last_cache_bytes=4 * _MIB),
        **dict.fromkeys([f"cortex-a{n}" for n in (53, 55, 57, 72, 73)], _CpuModel("+neon", 128 * _KIB, _MIB)),
        **dict.fromkeys(["cortex-a76", "cortex-a78", "cortex-x1"], _CpuModel("+neon", last_cache_bytes=4 * _MIB)),
        **dict.fromkeys([f"neoverse-{core}" for core in ("n1", "n2", "v1", "v2")], _CpuModel("+neon", _MIB)),
        **dict.fromkeys([f"apple-m{n}" for n in (1, 2, 3, 4)], _CpuModel("+neon", 2 * _MIB, 16 * _MIB)),
    },
}

_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_VERSION = r"[0-9]{1,2}(?:\.[0-9]{1,2}){0,2}"
# What may follow the architecture and any vendor, and the whole of LLVM's spelling. An Apple triple with no version
# would give an object with no platform, about which Apple's linker warns.
_SYSTEMS = {
    "linux|linux-gnu": "unknown-linux-gnu",
    "linux-musl": "unknown-linux-musl",
    "linux-android([0-9]{0,2})": r"unknown-linux-android\1",
    f"freebsd(?:{_VERSION})?": "unknown-freebsd",
    "none|elf|none-elf": "unknown-none-elf",
    f"darwin(?:{_VERSION})?|macosx?": "apple-macosx11.0",
    r"macosx?((?:1[1-9]|[2-9][0-9])(?:\.[0-9]{1,2}){0,2})": r"apple-macosx\1",
    "ios": "apple-ios14.0",
    "windows|windows-msvc|windows-msvc-elf": "pc-windows-msvc",  # llvmlite may add -elf to this machine's triple.
    "windows-gnu|mingw32": "pc-windows-gnu",
}
SYSTEMS = (
    *("linux-gnu", "linux-musl", "linux-android", "freebsd", "none-elf"),
    *("apple-macos", "apple-ios", "windows-msvc", "windows-gnu"),
)


def target_for(triple: str | None, cpu: str | None) -> tuple[Target, Machine]:
    """Return what the emitters and the planner need to know. Only `native` depends on this machine's CPU."""
    architecture, triple = _normalised(host().triple if triple is None else triple)
    is_this_architecture = architecture == _ARCHITECTURES.get(host().triple.partition("-")[0])
    if cpu == NATIVE and is_this_architecture:
        target = Target(triple, host().cpu, host().features)
        return target, machine_for(target)
    models = CPUS[architecture]
    name = next(iter(models)) if cpu is None else cpu
    if not isinstance(name, str) or name not in models:
        choices = [*models, NATIVE] if is_this_architecture else list(models)
        raise LayoutError(Option("cpu=", repr(cpu)), f" is not a CPU for {triple}. Give one of: {', '.join(choices)}.")
    model = models[name]
    target = Target(triple, name, model.features)
    return target, machine_for(target)._replace(l2_bytes=model.l2_bytes, last_cache_bytes=model.last_cache_bytes)


def _normalised(triple: str) -> tuple[str, str]:
    """Return a triple's architecture, and its spelling with all the parts that LLVM expects."""
    first, _, rest = str(triple).partition("-")
    if architecture := _ARCHITECTURES.get(first):
        for pattern, spelling in _SYSTEMS.items():
            if match := re.fullmatch(f"(?:(?:unknown|pc|apple|w64|none|conda|redhat|alpine)-)?(?:{pattern})", rest):
                return architecture, f"{architecture}-{match.expand(spelling)}"
    raise LayoutError(
        Option("target=", repr(triple)),
        " is not a target that restride can compile for. Give x86_64 or aarch64, and then a system, as in "
        f"aarch64-linux-gnu or x86_64-linux-gnu. The systems are: {', '.join(SYSTEMS)}.",
    )
