"""AVX-512's look-ups of bytes in plain IR, after Intel's manual, so that a CPU with AVX2 can test their users."""

from restride.cpu.emit import lookups
from restride.cpu.emit.function import Function
from restride.cpu.emit.values import I8, call

# Of each intrinsic: the place in its tables that a lane's index finds. Place 128 holds a zero.
_MEANINGS = {
    "llvm.x86.avx512.permvar.qi.512": lambda index, lane: index & 63,
    "llvm.x86.avx512.vpermi2var.qi.512": lambda index, lane: index & 127,
    "llvm.x86.avx512.pshuf.b.512": lambda index, lane: (index > 127).select(128, lane & 48 | index & 15),
}


def emulate(monkeypatch):
    monkeypatch.setattr(lookups, "call", _call)


def _call(builder, name, returns, *arguments):
    if name not in _MEANINGS:
        return call(builder, name, returns, *arguments)
    own = name.replace(".", "_")
    if own not in builder.module.globals:
        _define(Function(builder.module, None, own, returns, [returns] * len(arguments)), _MEANINGS[name])
    return call(builder, own, returns, *arguments)


def _define(f, place):
    f.ir.linkage = "internal"
    first, indices, *second = f.arguments
    table, lanes = f.local(I8, 129), f.local(I8, 64)
    for at, vector in zip((0, 64), (first, *second), strict=False):
        (table + at).store(vector)
    table[128] = 0
    lanes.store(indices)
    with f.loop(0, 64) as lane:
        lanes[lane] = table[place(lanes[lane].resized(64), lane)]
    f.finish(lanes.load(64))
