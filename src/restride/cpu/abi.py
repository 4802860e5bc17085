"""The records that Python writes and emitted code reads. Every field is 64 bits.

A kernel is `void kernel(i64 *arguments, i64 first, i64 stop, void **operands, void *constants, void *scratch)`. It does
the items from `first` to `stop` of one step, in any order relative to all other items of the program, and so on any
thread. The operands are the addresses of the signature's arrays.

A program is a `Header`, a `Guard` for each of those arrays, a `Stage` for each step, and then each step's arguments.
That of a take or a put ends with a `Lookup` and its blocks.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

from restride.cpu.plan.kernels import Lanes
from restride.cpu.plan.machine import LINE
from restride.cpu.plan.places import Word

MAX_THREADS = 256
MAX_OPERANDS = 12
WORD_BYTES = 8
WORDS_PER_LINE = LINE // WORD_BYTES


def packed(words: Iterable[int]) -> bytes:
    return array("q", words).tobytes()


@dataclass(frozen=True)
class Builtins:
    """Describes the emitted functions that Python calls: the launcher, the fillers of tables, and the screen."""


class Header(NamedTuple, Generic[Word]):
    pool: Word  # its address
    outputs: Word
    arrays: Word
    stages: Word
    tasks: Word
    long_tasks: Word  # where kernels take a while to get going, the most tasks that are long enough; otherwise 0
    threads: Word  # the most that would pay
    scratch_bytes: Word  # for each thread
    releases_gil: Word
    misalignment: Word  # the bits of the first output's address that must be 0
    lookup: Word  # where the `Lookup` of a take or a put lies, in words from the header; otherwise 0
    table_bytes: Word  # of the offsets that the launcher then makes from the indices


class Guard(NamedTuple, Generic[Word]):
    low: Word  # the bytes that an array reaches from its address
    end: Word
    in_place: Word  # a bit for each output that it may be, slot for slot


class Stage(NamedTuple, Generic[Word]):
    kernel: Word
    arguments: Word  # in words from the header
    items: Word


class Screen(NamedTuple, Generic[Word]):
    """Which values a dense array of floats may hold."""

    size: Word
    bits: Word  # 32 or 64
    least: Word  # these two are f64
    greatest: Word
    whole: Word
    nonzero: Word


class Lookup(NamedTuple, Generic[Word]):
    """Which indices are allowed. The blocks of the axis follow, as sizes and strides: the destination's, then the
    source's."""

    length: Word
    stride: Word  # in bytes
    bits: Word
    signed: Word
    least: Word
    size: Word
    wrap: Word  # is added to a negative index. An index that stays negative is skipped.
    puts: Word  # whether they point into the destination, and so must differ
    dst_words: Word
    src_words: Word


INDICES, OFFSETS = 2, 3  # among the operands of an indexed kernel, after the destination and the source
SKIPPED = -(1 << 63)  # stands for the source's offset of a skipped slice, in the table at `OFFSETS`


# The tile kernel


class TileArguments(NamedTuple, Generic[Word]):
    """The head of a step's arguments. Each table ends where the next begins, in words from here."""

    outer: Word  # for each outer loop an `OuterLoop`, then each operand's stride
    origins: Word  # each operand's offset, for every step of those outer loops that have tables
    rows: Word  # a record for each row of tiles; see `record_widths`
    cols: Word
    lines: Word  # the lines to prefetch, in bytes from a patch's start
    segments: Word  # the destination's offset of each staged segment; in bulk, the source's too
    end: Word
    patches: Word
    segment_length: Word
    segment_pitch: Word
    stays: Word  # whether the lines count from this patch's start, and not from the next one's
    indexed: Word  # where the `OuterLoop` lies whose offsets are looked up, if the kernel is indexed
    lead: Word  # see `Step`


class OuterLoop(NamedTuple, Generic[Word]):
    patches: Word
    chunk: Word
    last: Word  # the step at which the last patch starts


def record_widths(lanes: Sequence[Lanes], side: int) -> tuple[int, ...]:
    """How many offsets each operand has in the record of one tile's side: only the first, if its lanes are constant."""
    return tuple([1 if each else side for each in lanes])


# The pipeline kernel


class PipelineArguments(NamedTuple, Generic[Word]):
    outer: Word  # these two as in `TileArguments`, but with offsets in bytes
    origins: Word
    arrays: Word  # each operand's `Moving.array`
    calls: Word
    end: Word
    shares: Word  # items that each patch counts as
    buffer_bytes: Word  # the scratch memory after this is that of the kernels that are called


class CallRecord(NamedTuple, Generic[Word]):
    kernel: Word
    arguments: Word
    items: Word
    slots: Word  # where its `Slot`s lie
    slot_count: Word
