"""AVX-512's look-ups and narrowing in plain IR, after Intel's manual, so that a CPU with AVX2 can test their users."""

import functools

from restride.cpu.emit import arithmetic, lookups, packs
from restride.cpu.emit.function import Function
from restride.cpu.emit.shuffles import joined, sliced
from restride.cpu.emit.values import BF16, I8, I32, call, vector

# Of each intrinsic: the place in its tables that a lane's index finds. Place 128 holds a zero.
_LOOKUPS = {
    "llvm.x86.avx512.permvar.qi.512": lambda index, lane: index & 63,
    "llvm.x86.avx512.vpermi2var.qi.512": lambda index, lane: index & 127,
    "llvm.x86.avx512.pshuf.b.512": lambda index, lane: (index > 127).select(128, lane & 48 | index & 15),
}


def emulate(monkeypatch):
    for module in (lookups, arithmetic, packs):
        monkeypatch.setattr(module, "call", _call)


def _call(builder, name, returns, *arguments):
    if name in _NARROWINGS:
        return _NARROWINGS[name](*arguments)
    if name not in _LOOKUPS:
        return call(builder, name, returns, *arguments)
    own = name.replace(".", "_")
    if own not in builder.module.globals:
        _define(Function(builder.module, None, own, returns, [returns] * len(arguments)), _LOOKUPS[name])
    return call(builder, own, returns, *arguments)


def _define(f, place):
    f.ir.linkage = "internal"
    first, indices, *second = f.arguments
    table, lanes = f.local(I8, 129), f.local(I8, 64)
    for at, each in zip((0, 64), (first, *second), strict=False):
        (table + at).store(each)
    table[128] = 0
    lanes.store(indices)
    with f.loop(0, 64) as lane:
        lanes[lane] = table[place(lanes[lane].resized(64), lane)]
    f.finish(lanes.load(64))


def _pack(first, second, *, is_signed):
    """Saturate to half the width. Each 128 bits of the result come from the same 128 bits of both operands."""
    bits = first.bits // 2
    least, greatest = (-(1 << bits - 1), (1 << bits - 1) - 1) if is_signed else (0, (1 << bits) - 1)
    pairs = zip(sliced(first, first.lanes // 4), sliced(second, first.lanes // 4), strict=True)
    return joined([part for pair in pairs for part in pair]).max(least).min(greatest).resized(bits)


def _to_integers(floats, *_):
    return joined(
        [call(half.builder, "llvm.x86.avx.cvt.ps2dq.256", vector(I32, 8), half) for half in sliced(floats, 8)]
    )


def _is_subnormal(floats, classes):
    assert classes.ir.constant == 0x20
    magnitude = floats.as_bits() & 0x7FFFFFFF
    return (magnitude > 0) & (magnitude < 0x800000)


def _to_bf16(floats):
    """Round to nearest even. A subnormal becomes a zero of its sign, and a NaN becomes quiet."""
    bits = floats.as_bits()
    magnitude = bits & 0x7FFFFFFF
    rounded = (magnitude < 0x800000).select(bits - magnitude, bits + 0x7FFF + (bits >> 16 & 1))
    return ((magnitude > 0x7F800000).select(bits | 0x400000, rounded) >> 16).resized(16).viewed(BF16)


_NARROWINGS = {
    **{
        f"llvm.x86.avx512.pack{sign}s{widths}.512": functools.partial(_pack, is_signed=sign == "s")
        for sign in "su"
        for widths in ("wb", "dw")
    },
    "llvm.x86.avx512.mask.cvtps2dq.512": _to_integers,
    "llvm.x86.avx512.fpclass.ps.512": _is_subnormal,
    "llvm.x86.avx512bf16.cvtneps2bf16.512": _to_bf16,
    "llvm.x86.avx512bf16.cvtne2ps2bf16.512": lambda high, low: _to_bf16(joined([low, high])),
}
