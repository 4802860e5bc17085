"""Finding a dump's layout from a reference that holds the same values.

A few elements, chosen for their unusual values, are looked up under every candidate at once. What survives is compared
in full, simplest first. An element that refutes one candidate is then used as a probe against the rest.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import numpy as np

from restride import arrays
from restride.arrays import Array
from restride.blocks import Block, Dim, ceil_div, normalized
from restride.dtypes import DTYPES, DType, as_dtype
from restride.errors import DTypeError, LayoutError
from restride.floats import FORMATS, integer_range
from restride.forks import preload
from restride.inspect import candidates
from restride.inspect.candidates import Ending, Sieve, Table
from restride.inspect.diff import check_tolerances, compare, exceeds, unequal
from restride.inspect.fits import fits
from restride.inspect.names import vendor_formats
from restride.layout import Layout
from restride.lazy import lazy
from restride.notation.tags import LETTERS
from restride.ops.reorder import ascontiguous
from restride.runtime.numbers import number
from restride.runtime.operands import check_on_host, operand
from restride.tensor import Tensor

MOST_GROUPS = 8
_MOST_SPELLINGS, _SPELLINGS_SHOWN = 64, 4
_PROBES, _SIFTING_PROBES, _SAMPLE = 48, 12, 4096
_MOST_SURVIVORS, _MOST_COMPARISONS = 20_000, 64
# How the layout ends, and whether a header that is no whole number of elements comes first.
_ATTEMPTS: tuple[tuple[Ending, bool], ...] = (("exact", False), ("exact", True), ("trailing", False), ("leading", True))
_MOST_MISSES = 2  # probes that the nearest layout may fail


class Match(NamedTuple):
    layout: Layout
    note: str = ""  # vendors' names for it, or its pitch
    skip_bytes: int = 0
    allow_trailing: bool = False
    as_bytes: bool = False  # the dump's file says otherwise of itself

    def after(self, nbytes: int) -> Match:
        return self._replace(skip_bytes=self.skip_bytes + nbytes)

    @property
    def flags(self) -> str:
        skip = f" --skip-bytes {self.skip_bytes}" * bool(self.skip_bytes)
        return f"--from '{self.layout}'{skip}{' --allow-trailing' * self.allow_trailing}{' --as-bytes' * self.as_bytes}"


class Group(NamedTuple):
    """Layouts that put every element in the same place. They differ only in what they call padding."""

    matches: tuple[Match, ...]
    max_error: float
    clamped: int = 0  # elements of the reference that lie outside the range of the dump's type
    differing: int = 0  # elements that are off by more than the tolerance


@dataclass(frozen=True)
class Guess(Sequence[Layout]):
    """The layouts that match, likeliest first. With more than one group, the values cannot decide between them."""

    groups: tuple[Group, ...]
    nearest: Group | None = None  # if none matches: one that would, with a wider tolerance or but for a few elements

    def with_matches(self, change: Callable[[Match], Match]) -> Guess:
        def changed(group: Group) -> Group:
            return group._replace(matches=tuple(map(change, group.matches)))

        return Guess(tuple(map(changed, self.groups)), self.nearest and changed(self.nearest))

    @property
    def ambiguous(self) -> bool:
        return len(self.groups) > 1

    def __len__(self) -> int:
        return sum(len(group.matches) for group in self.groups)

    @overload
    def __getitem__(self, at: int) -> Layout: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[Layout]: ...
    def __getitem__(self, at: int | slice) -> Layout | Sequence[Layout]:
        return [match.layout for group in self.groups for match in group.matches][at]

    def __str__(self) -> str:
        if not self.groups:
            lines = ["No layout matches. Check the type, the scale and the zero point, or allow for noise with atol."]
            if self.nearest:
                (match, *_), error, _, differing = self.nearest
                lines.append(f"The nearest is {match.layout}, off by up to {error:.3g} in {differing} of its elements:")
                lines.append(f"  {match.flags}")
            return "\n".join(lines)
        lines = []
        if self.ambiguous:
            count = f"{len(self.groups)}{' or more' * (len(self.groups) >= MOST_GROUPS)}"
            lines.append(
                f"Ambiguous: the values fit {count} arrangements. A reference with more varied ones would decide."
            )
        if len(types := dict.fromkeys(layout.dtype.name for layout in self)) > 1:
            lines.append(f"The bytes read the same as {' and as '.join(types)}. Give the dtype that the device uses.")
        for matches, error, clamped, _ in self.groups:
            ends = f", with {clamped} elements clamped to the range of {matches[0].layout.dtype}" * bool(clamped)
            lines.append(f"Matches{f', off by up to {error:.3g}' if error else ' exactly'}{ends}:")
            lines += [f"  {m.flags}{f'   # {m.note}' * bool(m.note)}" for m in matches[:_SPELLINGS_SHOWN]]
            if len(matches) > 1:
                lines.append("  These put every element in the same place, so the data cannot tell them apart.")
        return "\n".join(lines)


def guess(
    buffer: Any,
    reference: Any,
    *,
    dtype: object = None,
    scale: float | None = None,
    zero_point: float | None = None,
    atol: float = 0,
) -> Guess:
    """Find the layouts under which the bytes of `buffer` hold the values of `reference`, an array or a `Tensor`.

    Without `dtype`, the buffer's own type is taken, or for bare bytes the likely ones are tried. `scale` and
    `zero_point` dequantise the buffer. Its type's own rounding is allowed for, and `atol` on top of that.

    >>> x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    >>> guess(x.transpose(2, 0, 1).tobytes(), x)[0]
    Layout.parse('f32[2,3,4]:cab')
    """
    check_tolerances(atol=atol)
    check_on_host(buffer, reference)
    array, held = arrays.as_numpy(buffer.data if isinstance(buffer, Tensor) else buffer)
    memory = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    wanted = operand(reference).layout.dtype.stored_as_bits
    want = np.asarray(ascontiguous(reference, "c128" if wanted.family == "complex" else "f64"))
    if not (want.size and 1 <= want.ndim <= len(LETTERS)):
        raise LayoutError(
            f"A reference of the shape {want.shape} shows no layout. It needs elements, in 1 to {len(LETTERS)} dims."
        )
    terms = {"src_scale": scale, "src_zero_point": zero_point}
    options = {name: number(value, name[4:]).real for name, value in terms.items() if value is not None}
    if not 0 < abs(options.get("src_scale", 1)) < math.inf:
        raise LayoutError(f"A scale of {scale} would erase every value. A scale is finite and not 0.")
    if dtype is not None or held != "u8":
        types = [held if dtype is None else as_dtype(dtype)]
    else:
        types = _likely_types(wanted, bool(options))
    if zero_point is not None and not types[0].is_integer:
        raise DTypeError(f"A zero point goes with integers, not with {types[0]}. Leave it out.")

    def search(each: DType, ending: Ending, odd_header: bool) -> Guess:
        lead = len(memory) % each.itemsize * odd_header
        if odd_header and ending == "exact" and not lead:
            return Guess(())
        groups = _Search(memory[lead:], each, want, wanted, options, atol).groups(ending)
        return Guess(tuple(groups)).with_matches(lambda match: match.after(lead))

    for ending, odd_header in _ATTEMPTS:
        for at, each in enumerate(types):
            if found := search(each, ending, odd_header):
                undecided = each.is_integer and (options or each is not wanted)  # its sign is only our guess
                twins = [
                    other for other in types[at + 1 :] if undecided and other.is_integer and other.bits == each.bits
                ]
                others = [group for twin in twins for group in search(twin, ending, odd_header).groups]
                return Guess((*found.groups, *others))
    finite = want[np.isfinite(want)]
    slack = float(finite.std()) / 4 if finite.size else 0
    searches = (_Search(memory, each, want, wanted, options, atol, slack) for each in types if slack > 0)
    return Guess((), next((group for each in searches for group in each.groups("exact")), None))


def _likely_types(wanted: DType, quantised: bool) -> list[DType]:
    if quantised:
        names = ["s8", "u8", "s16", "u16", "s32", "s4", "u4"]
    elif wanted.family == "complex":
        names = [wanted.name, "c64", "c128"]
    else:
        names = [wanted.name, *["s32", "s8", "u8"] * wanted.is_integer, "f32", "f16", "bf16"]
    return [DTYPES[name] for name in dict.fromkeys(names)]


class _Search:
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
        """An item for each slot."""
        flat = Tensor(self.memory, Layout(self.slots, dtype=self.dtype), exact=False)
        return flat.unpack() if self.dtype.bits < 8 else flat.data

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
