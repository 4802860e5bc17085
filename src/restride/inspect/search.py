"""Searching for the layouts under which a dump, read as one type, holds a reference's values.

A few elements, chosen for their unusual values, are looked up under every candidate at once. What survives is compared
in full, simplest first. An element that refutes one candidate is then used as a probe against the rest.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from restride.arrays import Array
from restride.blocks import Block, Dim, ceil_div, normalized
from restride.dtypes import DType
from restride.errors import LayoutError
from restride.floats import FORMATS, integer_range
from restride.forks import preload
from restride.inspect import candidates
from restride.inspect.candidates import Ending, Sieve, Table
from restride.inspect.diff import compare, exceeds, unequal
from restride.inspect.fits import fits
from restride.inspect.names import vendor_formats
from restride.layout import Layout
from restride.lazy import lazy
from restride.tensor import Tensor

MOST_GROUPS = 8
_MOST_SPELLINGS = 64
_PROBES, _SIFTING_PROBES, _SAMPLE = 48, 12, 4096
_MOST_SURVIVORS, _MOST_COMPARISONS = 20_000, 64
_MOST_MISSES = 2  # probes that the nearest layout may fail


class Match(NamedTuple):
    layout: Layout
    note: str = ""  # vendors' names for it, or its pitch
    skip_bytes: int = 0
    allow_trailing: bool = False
    as_bytes: bool = False  # the dump's file says otherwise of itself
    scale: float | None = None  # these two, if they were fitted
    zero_point: int | None = None

    def after(self, nbytes: int) -> Match:
        return self._replace(skip_bytes=self.skip_bytes + nbytes)

    @property
    def flags(self) -> str:
        skip = f" --skip-bytes {self.skip_bytes}" * bool(self.skip_bytes)
        switches = " --allow-trailing" * self.allow_trailing + " --as-bytes" * self.as_bytes
        numbers = f" --scale {self.scale}" * bool(self.scale) + f" --zero-point {self.zero_point}" * bool(
            self.zero_point
        )
        return f"--from '{self.layout}'{skip}{switches}{numbers}"


class Group(NamedTuple):
    """Layouts that put every element in the same place. They differ only in what they call padding."""

    matches: tuple[Match, ...]
    max_error: float
    clamped: int = 0  # elements of the reference that lie outside the range of the dump's type
    differing: int = 0  # elements that are off by more than the tolerance


class Search:
    """Of one dump, read as one type. With `slack`, a further tolerance, it seeks the nearest layout."""

    def __init__(
        self,
        memory: Array,
        dtype: DType,
        want: Array,
        wanted: DType,
        options: dict[str, float],
        atol: float,
        slack: float = 0,
    ) -> None:
        self.unclamped, self.slack = want, slack
        self._asked, self._answers = collections.Counter[bytes](), dict[bytes, Array]()  # by probe
        self.most_wrong = max(want.size // 100, want.size >= 8) if slack else 0  # elements
        self.most_misses = min(self.most_wrong, _MOST_MISSES)
        self.memory, self.dtype, self.want, self.options = memory, dtype, want, options
        self.slots, self.atol, self.rtol = 8 * len(memory) // dtype.bits, atol, 0.0
        scale, zero = options.get("src_scale", 1), options.get("src_zero_point", 0)
        if options and dtype.is_integer:  # what the reference becomes when it is rounded and clamped
            least, greatest = sorted((end - zero) * scale for end in integer_range(dtype))
            self.want = np.clip(want, least, greatest)
            self.slack = min(slack, (greatest - least) / 8)  # or where most values are clamped, any layout is near
            self.atol, self.rtol = atol + abs(scale) / 2, 1e-6
        elif dtype.name in FORMATS and (options or dtype is not wanted):
            format = FORMATS[dtype.name]
            self.atol += float(format.value(1)) * abs(scale)
            self.rtol = max(2.0**-format.mantissa_bits, 1e-6 * bool(options))

    def groups(self, ending: Ending) -> list[Group]:
        if self.slots < self.want.size or (self.dtype.family == "complex") != (self.want.dtype.kind == "c"):
            return []
        shape, probes, survivors = self.want.shape, _probes(self.want), []
        sieve = Sieve(probes[:_SIFTING_PROBES], self._looked_up, self.most_misses)
        for table in candidates.tables(shape, self.slots, ceil_div(8, self.dtype.bits), ending, sieve):
            survivors.append(self._passing(table, probes).likeliest(_MOST_SURVIVORS))
        table = candidates.joined(survivors, len(shape)).likeliest(_MOST_SURVIVORS)
        named, groups = list(self._named(ending, probes)), list[Group]()
        for _ in range(_MOST_COMPARISONS):
            rows = table.alike(shape)
            matches = [self._match(table, row) for row in rows[:_MOST_SPELLINGS]]
            if not (matches or named) or len(groups) == (1 if self.slack else MOST_GROUPS):
                break
            place = _place((matches or named)[0])
            matches += [match for match in named if _place(match) == place]
            named = [match for match in named if _place(match) != place]
            table = table.select(np.setdiff1d(np.arange(len(table.start)), rows))
            dump = Tensor(self.memory[matches[0].skip_bytes :], matches[0].layout, exact=False)
            found = compare(dump, self.want, self.atol + self.slack, self.rtol, self.options)
            if found.count <= self.most_wrong:
                groups.append(self._group(self._with_plain(_merged(matches), ending), dump, found.max_error))
            table = self._passing(table, np.array([mismatch.at for mismatch in found.first]))
        return groups

    def _group(self, matches: tuple[Match, ...], dump: Tensor, error: float) -> Group:
        clamped = 0
        if self.want is not self.unclamped:
            clamped = int(np.count_nonzero(np.abs(self.want - self.unclamped) > self.atol))
            if not np.array_equal(self.want, self.unclamped):
                error = compare(dump, self.unclamped, self.atol, self.rtol, self.options).max_error
        differing = compare(dump, self.want, self.atol, self.rtol, self.options).count if self.slack else 0
        return Group(matches, error, clamped, differing)

    def _with_plain(self, matches: tuple[Match, ...], ending: Ending) -> tuple[Match, ...]:
        """Padding that all lies after the elements may as well be trailing bytes. An exact fit still comes first."""
        skip, dims = _place(matches[0])
        plain = Layout(self.want.shape, blocks=dims, dtype=self.dtype)
        if plain.is_padded or not plain.is_packed or fits(plain, len(self.memory) - skip):
            return matches
        others, at = [match for match in matches if match.layout != plain], int(ending != "trailing")
        own = next((match for match in matches if match.layout == plain), Match(plain, "", skip, True))
        return (*others[:at], own, *others[at:])

    @lazy
    def stored(self) -> Any:
        return items_of(self.memory, self.dtype)

    def _agree(self, offsets: Array, index: Array) -> Array:
        with np.errstate(all="ignore"):
            got = self.stored[offsets].astype(self.want.dtype)
            got = (got - self.options.get("src_zero_point", 0)) * self.options.get("src_scale", 1)
        want = np.broadcast_to(self.want[tuple(index.T)], got.shape)
        (at, errors), agree = unequal(got, want), np.ones(len(got), bool)
        agree[at] = ~exceeds(errors, want[at], self.atol + self.slack, self.rtol)
        return agree

    def _looked_up(self, offsets: Array, index: Array) -> Array:
        """As `_agree`. Once a probe has been tried at more offsets than there are slots, all its answers are kept."""
        if (probe := index.tobytes()) not in self._answers:
            self._asked[probe] += len(offsets)
            if self._asked[probe] < self.slots:
                return self._agree(offsets, index)
            self._answers[probe] = self._agree(np.arange(self.slots), index)
        return self._answers[probe].take(offsets)

    def _passing(self, table: Table, probes: Array) -> Table:
        misses = np.zeros(len(table.start), np.int8)
        for index in probes:
            if not len(misses):
                break
            misses += ~self._agree(table.offsets(index), index)
            if not (kept := misses <= self.most_misses).all():
                table, misses = table.select(kept), misses[kept]
        return table

    def _match(self, table: Table, row: int) -> Match:
        layout, note = table.layout(row, self.want.shape, self.dtype)
        skip = int(table.start[row]) * self.dtype.bits // 8
        return Match(layout, note, skip, not fits(layout, len(self.memory) - skip))

    def _named(self, ending: Ending, probes: Array) -> Iterator[Match]:
        for format, layout in self._vendor_layouts():
            spare = len(self.memory) - layout.nbytes
            if (
                fits(layout, len(self.memory))
                if ending == "exact"
                else 0 < spare < max(layout.nbytes, candidates.SPARE)
            ):
                skip = spare * (ending == "leading")
                offsets = np.array([layout.offset_of(index) for index in probes.tolist()])
                agree = self._agree(offsets + 8 * skip // self.dtype.bits, probes)
                if 8 * skip % self.dtype.bits == 0 and np.count_nonzero(~agree) <= self.most_misses:
                    yield Match(layout, format, skip, ending == "trailing")

    def _vendor_layouts(self) -> Iterator[tuple[str, Layout]]:
        """A dump may have its format's tail, or lack it."""
        for format in vendor_formats(self.dtype):
            with contextlib.suppress(LayoutError):
                layout = Layout(self.want.shape, format, dtype=self.dtype)
                if layout._tail and layout.nbytes <= len(self.memory):
                    yield format, layout
                yield format, layout._trimmed


def items_of(memory: Array, dtype: DType) -> Any:
    """One for each slot."""
    flat = Tensor(memory, Layout(8 * len(memory) // dtype.bits, dtype=dtype), exact=False)
    return flat.unpack() if dtype.bits < 8 else flat.data


def _probes(want: Array) -> Array:
    """Indices to look up: by turns one with an outlying value and a random one, even where most values are alike."""
    preload("numpy.random")
    preload("numpy.ma")
    flat, random = want.reshape(-1), np.random.default_rng(0)
    at = random.integers(0, flat.size, _SAMPLE)
    values, counts = np.unique(flat[at], return_counts=True)
    commonest = values[counts.argmax()]
    if 2 * counts.max() > _SAMPLE and len(others := np.flatnonzero(flat != commonest)):
        at[: _SAMPLE // 2] = random.choice(others, _SAMPLE // 2)
    at = random.permutation(np.unique(at))
    with np.errstate(all="ignore"):
        outlying = at[np.argsort(-np.abs(flat[at] - commonest), kind="stable")[: _PROBES // 2]]
    by_turns = np.stack([outlying, at[: len(outlying)]], 1).reshape(-1)
    return np.stack(np.unravel_index(list(dict.fromkeys(by_turns.tolist())), want.shape), 1)


def _place(match: Match) -> tuple[int, list[Dim]]:
    """What decides where the elements are: the blocks in normal form, less all that only padding reaches."""
    dims = []
    for size, dim in zip(match.layout.shape, match.layout.dim_blocks, strict=True):
        kept = []
        for block in dim:
            kept.append(Block(min(block.size, size), block.stride))
            size = ceil_div(size, block.size)
        dims.append(normalized(kept))
    return match.skip_bytes, dims


def _merged(matches: list[Match]) -> tuple[Match, ...]:
    """Each layout once, with the first three vendors' names for it. Those that have a name come first."""
    first, names = dict[Layout, Match](), dict[Layout, dict[str, str]]()
    for match in matches:
        first.setdefault(match.layout, match)
        if ":" in match.note:
            names.setdefault(match.layout, {}).setdefault(match.note.partition(":")[0], match.note)
    named = [first.pop(layout)._replace(note=", ".join(list(each.values())[:3])) for layout, each in names.items()]
    return (*named, *first.values())
