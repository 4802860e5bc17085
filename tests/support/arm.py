"""Running programs for AArch64 under qemu-user, launcher and threads included. Only the loader is left out."""

import ctypes
import struct
import subprocess
from pathlib import Path

import numpy as np

from restride.arrays import Buffer
from restride.cpu import compiler, executable, program
from restride.cpu.abi import MAX_THREADS, WORDS_PER_LINE, Builtins
from restride.cpu.builtins import builtin

from support.targets import ARM

KERNEL_TAG = 0x7E57 << 48
TOOLS = ("aarch64-linux-gnu-gcc", "qemu-aarch64")


class Emulator:
    def __init__(self, folder, monkeypatch):
        self._folder, self._assemble, self._numbers = folder, program.assemble, {}
        self._programs = {}  # by id: the program, the kernels that it calls, and its operands' extents
        subprocess.run([TOOLS[0], "-c", Path(__file__).with_suffix(".c"), "-o", folder / "main.o"], check=True)
        builtin("records")  # tables are the same on any CPU, so the host's code fills them
        monkeypatch.setattr(compiler, "address_of", self._number)
        monkeypatch.setattr(program, "assemble", self._remember)
        monkeypatch.setattr(executable, "builtin", lambda name: self._launch)

    def _number(self, code, target):
        return KERNEL_TAG + self._numbers.setdefault(code, len(self._numbers))

    def _remember(self, problem, schedule, target):
        self._numbers = {Builtins(): 0}
        words = self._assemble(problem, schedule, target)
        self._programs[id(words)] = words, list(self._numbers), [o._extent for o in problem.signature.arrays.values()]
        return words

    def _linked(self, codes):
        symbols = [compiler.symbol_for(code, ARM) for code in codes]
        for code, symbol in zip(codes, symbols, strict=True):
            if not (self._folder / f"{symbol}.o").exists():
                (self._folder / f"{symbol}.o").write_bytes(compiler.compile_object(code, ARM))
        (self._folder / "table.s").write_text(
            f".data\n.globl kernels\nkernels: .quad {symbols[0]}_launch, {', '.join([*symbols[1:], '0'])}\n"
        )
        objects = [f"{symbol}.o" for symbol in symbols]
        subprocess.run([TOOLS[0], "-static", "main.o", "table.s", *objects, "-o", "run"], cwd=self._folder, check=True)
        return self._folder / "run"

    def _launch(self, words, constants, buffers):
        """Each operand is copied, and the bytes that changed are copied back. So operands may lie among each other."""
        buffers = [*map(Buffer._make, buffers)]
        _, codes, extents = self._programs[id(words)]
        threads = np.zeros(MAX_THREADS * WORDS_PER_LINE, np.int64)
        threads[0] = 3
        reaches = [*extents, (0, buffers[-1].owner.nbytes)]  # the last is that of any statistics
        spans = [ctypes.create_string_buffer(each, len(each)) for each in (threads.tobytes(), words, constants)]
        spans += [
            (ctypes.c_char * (end - low)).from_address(each.address + low)
            for each, (low, end) in zip(buffers, reaches, strict=False)
        ]
        lows = [0, 0, 0, *[low for low, _ in reaches]]
        sent = [struct.pack("<qq", len(span), -low) + span.raw for span, low in zip(spans, lows, strict=False)]
        given = struct.pack("<q", len(spans)) + b"".join(sent)
        out = subprocess.run([TOOLS[1], self._linked(codes)], input=given, stdout=subprocess.PIPE, check=True).stdout
        ends = np.cumsum([len(span) for span in spans])
        befores = [np.frombuffer(span.raw, np.uint8) for span in spans]
        for span, before, end in list(zip(spans, befores, ends, strict=True))[3:]:
            after = np.frombuffer(out[end - len(span) : end], np.uint8)
            np.frombuffer(span, np.uint8)[after != before] = after[after != before]
        return 0
