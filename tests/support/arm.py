"""Running programs for AArch64 under qemu-user, with the runner and its threads. Only the loader is left out."""

import ctypes
import struct
import subprocess
from pathlib import Path

import numpy as np

from restride.cpu import compiler
from restride.cpu.abi import DONE, Runner
from restride.cpu.plan.planner import schedule
from restride.cpu.program import assemble
from restride.cpu.target import machine_for

from support.targets import ARM

TOOLS = ("aarch64-linux-gnu-gcc", "qemu-aarch64")

folder = None  # where objects are kept; the fixture `cpu` sets it


class ArmExecutable:
    def __init__(self, passes, choices, signature):
        self.schedule = schedule(passes, machine_for(ARM), choices)
        self._program = assemble(self.schedule).scheduled()
        self._extents = [layout._byte_range for layout in signature.arrays.values()]

    def describe(self):
        return [str(step) for step in self.schedule.steps]

    def _linked(self):
        if not (folder / "main.o").exists():
            subprocess.run([TOOLS[0], "-c", Path(__file__).with_suffix(".c"), "-o", folder / "main.o"], check=True)
        codes = [Runner(), *self._program.kernels]
        runner, *kernels = symbols = [compiler.symbol_for(code, ARM) for code in codes]
        for code, symbol in zip(codes, symbols, strict=True):
            if not (folder / f"{symbol}.o").exists():
                (folder / f"{symbol}.o").write_bytes(compiler.compile_object(code, ARM))
        words = {
            "run": f"{runner}_run",
            "parallel_for": f"{runner}_parallel_for",
            "kernel_table": self._program.table,
            "kernel_count": len(kernels),
            "kernels": ", ".join([*kernels, "0"]),
        }
        table = "".join(f".globl {name}\n{name}: .quad {value}\n" for name, value in words.items())
        (folder / "table.s").write_text(f".data\n.balign 8\n{table}")
        objects = [f"{symbol}.o" for symbol in dict.fromkeys(symbols)]
        subprocess.run([TOOLS[0], "-static", "main.o", "table.s", *objects, "-o", "run"], cwd=folder, check=True)
        return folder / "run"

    def run(self, constants, buffers):
        """Each array is copied, and the bytes that changed are copied back. So arrays may lie among each other."""
        program = self._program.words.tobytes()
        spans = [(ctypes.create_string_buffer(each, len(each)), 0) for each in (program, constants)]
        for buffer, (low, end) in zip(buffers, self._extents, strict=True):
            spans.append(((ctypes.c_char * (end - low)).from_address(buffer[0] + low), low))
        sent = [struct.pack("<qq", len(span), -low) + span.raw for span, low in spans]
        given = struct.pack("<q", len(spans)) + b"".join(sent)
        out = subprocess.run([TOOLS[1], self._linked()], input=given, stdout=subprocess.PIPE, check=True).stdout
        assert struct.unpack_from("<q", out) == (DONE,)
        ends = 8 + np.cumsum([len(span) for span, _ in spans])
        befores = [np.frombuffer(span.raw, np.uint8) for span, _ in spans]
        for (span, _), before, end in list(zip(spans, befores, ends, strict=True))[2:]:
            after = np.frombuffer(out[end - len(span) : end], np.uint8)
            np.frombuffer(span, np.uint8)[after != before] = after[after != before]
