"""The two kernels that move runs of bytes within one array. `plan.map.rectangles` uses them."""

from __future__ import annotations

from restride.cpu.abi import WORD_BYTES
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.values import I8, I32, PTR, Value
from restride.cpu.plan.kernels import CycleKernel, RepitchKernel
from restride.cpu.plan.machine import LINE
from restride.cpu.plan.map.rectangles import CycleArguments, RepitchArguments

_RUNS_AHEAD = 6  # how far along its cycle a run is prefetched
_MAX_PREFETCHED = 16 * LINE  # bytes of a run. The hardware prefetches the rest.


def emit_cycles(f: Function, kernel: CycleKernel) -> None:
    """Transpose a matrix of runs. The scratch memory holds a bit for each run that is in its place, and one run."""
    words, _, _, operands, _, scratch, _ = f.arguments
    arguments: CycleArguments[Value] = Pointer(words).record(CycleArguments)
    rows, cols, run_bytes = arguments
    matrix = Pointer(Pointer(operands, PTR)[0], I8)
    count = rows * cols
    placed = Pointer(scratch)
    bitmap_words = (count + 63) >> 6
    saved = placed + bitmap_words
    f.call("memset", PTR, placed, f.constant(0, I32), bitmap_words * WORD_BYTES)

    def source_of(position: Value) -> Value:
        return position % rows * cols + position // rows

    def run_at(position: Value) -> Pointer:
        return matrix + position * run_bytes

    def bit_of(position: Value) -> Value:
        return f.constant(1) << (position & 63)

    with f.loop(0, count) as start, f.when((placed[start >> 6] & bit_of(start)).equals(0)):
        ahead = f.variable(start)

        def prefetch_next() -> None:
            ahead.value = source_of(ahead.value)
            with f.loop(0, run_bytes.min(_MAX_PREFETCHED), LINE) as offset:
                (run_at(ahead.value) + offset).prefetch()

        with f.loop(0, _RUNS_AHEAD):
            prefetch_next()
        f.copy_bytes(saved, run_at(start), run_bytes)
        vacant = f.variable(start)
        with f.forever() as leave_if:
            placed[vacant.value >> 6] |= bit_of(vacant.value)
            source = source_of(vacant.value)
            leave_if(source.equals(start))
            prefetch_next()
            f.copy_bytes(run_at(vacant.value), run_at(source), run_bytes)
            vacant.value = source
        f.copy_bytes(run_at(vacant.value), saved, run_bytes)
    f.finish()


def emit_repitch(f: Function, kernel: RepitchKernel) -> None:
    """Move rows to another pitch, starting at the end where none overwrites a row that has yet to move."""
    words, _, _, operands, *_ = f.arguments
    rows, old_pitch, new_pitch = Pointer(words).record(RepitchArguments)
    matrix = Pointer(Pointer(operands, PTR)[0], I8)
    with f.loop(1, rows) as k:
        row = (new_pitch > old_pitch).select(rows - k, k)
        f.copy_bytes(matrix + row * new_pitch, matrix + row * old_pitch, old_pitch.min(new_pitch))
    f.finish()
