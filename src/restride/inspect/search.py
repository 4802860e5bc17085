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
from restride.inspect import candidates
from restride.inspect.byte_lengths import fits
from restride.inspect.candidates import Ending, Sieve, Table
from restride.inspect.diff import Difference, compare, exceeds, unequal
from restride.inspect.vendor_names import vendor_formats
from restride.layout import Layout
from restride.support.forks import preload
from restride.support.lazy import lazy
from restride.tensor import Tensor

MOST_GROUPS = 8
_MOST_SPELLINGS = 64
_PROBES, _SIFTING_PROBES, _SAMPLE = 48, 12, 4096
_MOST_SURVIVORS, _MOST_COMPARISONS = 20_000, 64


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
    correlation: float | None = None  # of the dump with the reference; computed only for a group that does not match
    scale_axis: int | None = None  # the dim along which such a group seems to have a scale for each index


class Search:
    """The search of one dump, read as one type."""

    def __init__(
        self, memory: Array, dtype: DType, want: Array, wanted: DType, options: dict[str, float], atol: float
    ) -> None:
        self.unclamped = want
        self._asked, self._answers = collections.Counter[bytes](), dict[bytes, Array]()  # by probe
        self.memory, self.dtype, self.want, self.options = memory, dtype, want, options
        self.slots, self.atol, self.rtol = 8 * len(memory) // dtype.bits, atol, 0.0
        scale, zero = options.get("src_scale", 1), options.get("src_zero_point", 0)
        if options and dtype.is_integer:  # what the reference becomes when it is rounded and clamped
            least, greatest = sorted((end - zero) * scale for end in integer_range(dtype))
            self.want = np.clip(want, least, greatest)
            self.atol, self.rtol = atol + abs(scale) / 2, 1e-6
        elif dtype.name in FORMATS and (options or dtype is not wanted):
            format = FORMATS[dtype.name]
            self.atol += float(format.value(1)) * abs(scale)
            self.rtol = max(2.0**-format.mantissa_bits, 1e-6 * bool(options))

    @property
    def is_possible(self) -> bool:
        """Whether the dump is long enough, and is complex exactly if the reference is."""
        return self.slots >= self.want.size and (self.dtype.family == "complex") == (self.want.dtype.kind == "c")

    def groups(self, ending: Ending) -> list[Group]:
        """Find the layouts under which every element agrees with the reference."""
        if not self.is_possible:
            return []
        shape, probes, survivors = self.want.shape, probes_of(self.want, _PROBES), []
        sieve = Sieve(probes[:_SIFTING_PROBES], self._looked_up)
        for table in candidates.tables(shape, self.slots, ceil_div(8, self.dtype.bits), ending, sieve):
            survivors.append(self._passing(table, probes).likeliest(_MOST_SURVIVORS))
        table = candidates.joined(survivors, len(shape)).likeliest(_MOST_SURVIVORS)
        named = [each for each in self.vendor_matches(ending) if self._agree(self.offsets(each, probes), probes).all()]
        groups: list[Group] = []
        for _ in range(_MOST_COMPARISONS):
            rows = table.alike(shape)
            matches = self.matches(table, rows)
            if not (matches or named) or len(groups) == MOST_GROUPS:
                break
            place = placement((matches or named)[0])
            matches += [match for match in named if placement(match) == place]
            named = [match for match in named if placement(match) != place]
            table = table.select(np.setdiff1d(np.arange(len(table.start)), rows))
            found = self._compared(matches[0], self.want)
            if found.ok:
                groups.append(self.group(matches, ending, found))
            table = self._passing(table, np.array([mismatch.at for mismatch in found.first]))
        return groups

    def group(self, matches: list[Match], ending: Ending, found: Difference | None = None) -> Group:
        """Report on matches that place every element alike. `found` is their comparison, if it was already made."""
        return self.measured(Group(self._with_plain(_merged(matches), ending), 0), found)

    def measured(self, group: Group, found: Difference | None = None) -> Group:
        """Fill in a group's errors under this search's scale and tolerance."""
        if found is None:
            found = self._compared(group.matches[0], self.want)
        error = found.max_error
        clamped = 0
        if self.want is not self.unclamped:
            clamped = int(np.count_nonzero(np.abs(self.want - self.unclamped) > self.atol))
            if not np.array_equal(self.want, self.unclamped):
                error = self._compared(group.matches[0], self.unclamped).max_error
        return group._replace(max_error=error, clamped=clamped, differing=found.count)

    def tensor(self, match: Match) -> Tensor:
        return Tensor(self.memory[match.skip_bytes :], match.layout, exact=False)

    def offsets(self, match: Match, indices: Array) -> Array:
        """Return the slots of the dump that hold these elements."""
        start = 8 * match.skip_bytes // self.dtype.bits
        return np.array([start + match.layout.offset_of(index) for index in indices.tolist()])

    def _compared(self, match: Match, want: Array) -> Difference:
        return compare(self.tensor(match), want, self.atol, self.rtol, self.options)

    def _with_plain(self, matches: tuple[Match, ...], ending: Ending) -> tuple[Match, ...]:
        """Padding that all lies after the elements may as well be trailing bytes. An exact fit still comes first."""
        skip, dims = placement(matches[0])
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
        agree[at] = ~exceeds(errors, want[at], self.atol, self.rtol)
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
        for index in probes:
            if not len(table.start):
                break
            if not (agree := self._agree(table.offsets(index), index)).all():
                table = table.select(agree)
        return table

    def matches(self, table: Table, rows: Array) -> list[Match]:
        return [self._match(table, row) for row in rows[:_MOST_SPELLINGS]]

    def _match(self, table: Table, row: int) -> Match:
        layout, note = table.layout(row, self.want.shape, self.dtype)
        skip = int(table.start[row]) * self.dtype.bits // 8
        return Match(layout, note, skip, not fits(layout, len(self.memory) - skip))

    def vendor_matches(self, ending: Ending) -> Iterator[Match]:
        """Yield the vendors' formats that suit the dump's length, whatever its values."""
        for format, layout in self._vendor_layouts:
            spare = len(self.memory) - layout.nbytes
            if (
                fits(layout, len(self.memory))
                if ending == "exact"
                else 0 < spare < max(layout.nbytes, candidates.SPARE)
            ):
                skip = spare * (ending == "leading")
                if 8 * skip % self.dtype.bits == 0:
                    yield Match(layout, format, skip, ending == "trailing")

    @lazy
    def _vendor_layouts(self) -> list[tuple[str, Layout]]:
        found = []
        for format in vendor_formats(self.dtype):
            with contextlib.suppress(LayoutError):
                found.append((format, Layout(self.want.shape, format, dtype=self.dtype)))
        return found


def items_of(memory: Array, dtype: DType) -> Any:
    """One for each slot."""
    flat = Tensor(memory, Layout(8 * len(memory) // dtype.bits, dtype=dtype), exact=False)
    return flat.unpack() if dtype.bits < 8 else flat.data


def probes_of(want: Array, count: int) -> Array:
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
        outlying = at[np.argsort(-np.abs(flat[at] - commonest), kind="stable")[: ceil_div(count, 2)]]
    by_turns = np.stack([outlying, at[: len(outlying)]], 1).reshape(-1)
    return np.stack(np.unravel_index(list(dict.fromkeys(by_turns.tolist())), want.shape), 1)


def placement(match: Match) -> tuple[int, list[Dim]]:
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
