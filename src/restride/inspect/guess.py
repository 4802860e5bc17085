"""Finding a dump's layout, and perhaps its scale, from a reference that holds the same values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from restride import arrays
from restride.arrays import Array
from restride.dtypes import DTYPES, DType, as_dtype
from restride.errors import DTypeError, LayoutError
from restride.floats import integer_range
from restride.inspect import scale_fitting
from restride.inspect.candidates import Ending
from restride.inspect.diff import check_tolerances
from restride.inspect.nearest import nearest_groups
from restride.inspect.search import MOST_GROUPS, Group, Match, Search, items_of
from restride.layout import Layout
from restride.notation.tags import LETTERS
from restride.ops.contiguous import ascontiguous
from restride.runtime.operands import check_on_host, operand
from restride.runtime.scalars import number
from restride.tensor import Tensor

_SPELLINGS_SHOWN = 4
# How the layout ends, and whether a header that is no whole number of elements comes first.
_ATTEMPTS: tuple[tuple[Ending, bool], ...] = (("exact", False), ("exact", True), ("trailing", False), ("leading", True))


@dataclass(frozen=True)
class Guess(Sequence[Layout]):
    """The layouts that match, likeliest first. With more than one group, the values cannot decide between them.

    If none matches, the result is empty and so false, and `inexact` ranks the layouts that correlate best.
    """

    groups: tuple[Group, ...]
    nearest: Group | None = None
    runners_up: tuple[Group, ...] = ()

    def with_matches(self, change: Callable[[Match], Match]) -> Guess:
        def changed(group: Group) -> Group:
            return group._replace(matches=tuple(map(change, group.matches)))

        nearest = self.nearest and changed(self.nearest)
        return Guess(tuple(map(changed, self.groups)), nearest, tuple(map(changed, self.runners_up)))

    @property
    def inexact(self) -> tuple[Group, ...]:
        """If no layout matches, the nearest and the runners-up, in the order of their `correlation`."""
        return (self.nearest, *self.runners_up) if self.nearest else ()

    @property
    def ambiguous(self) -> bool:
        return len(self.groups) > 1

    @property
    def best(self) -> Match | None:
        """The likeliest match, or else the nearest."""
        return next((group.matches[0] for group in (*self.groups, self.nearest) if group), None)

    @property
    def scale(self) -> float | None:
        """With `zero_point`, what was fitted to a quantised dump for which no scale was given."""
        return self.best and self.best.scale

    @property
    def zero_point(self) -> int | None:
        return self.best and self.best.zero_point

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
                lines.append(_diagnosis(self.nearest))
                lines.append("Inexact, ranked by correlation:")
                for group in self.inexact:
                    score = "" if group.correlation is None else f"{group.correlation:.4f}  "
                    lines.append(f"  {score}{_flags_line(group.matches[0])}")
            return "\n".join(lines)
        lines = [f"A scale of {self.scale} and a zero point of {self.zero_point or 0} were fitted."] * bool(self.scale)
        if self.ambiguous:
            count = f"{len(self.groups)}{' or more' * (len(self.groups) >= MOST_GROUPS)}"
            lines.append(
                f"Ambiguous: the values fit {count} arrangements. A reference with more varied ones would decide."
            )
        if len(types := dict.fromkeys(layout.dtype.name for layout in self)) > 1:
            lines.append(f"The bytes read the same as {' and as '.join(types)}. Give the dtype that the device uses.")
        for matches, error, clamped, *_ in self.groups:
            ends = f", with {clamped} elements clamped to the range of {matches[0].layout.dtype}" * bool(clamped)
            lines.append(f"Matches{f', off by up to {error:.3g}' if error else ' exactly'}{ends}:")
            lines += [f"  {_flags_line(match)}" for match in matches[:_SPELLINGS_SHOWN]]
            if len(matches) > 1:
                lines.append("  These put every element in the same place, so the data cannot tell them apart.")
        return "\n".join(lines)


def _flags_line(match: Match) -> str:
    return f"{match.flags}   # {match.note}" if match.note else match.flags


def _diagnosis(nearest: Group) -> str:
    start = f"The nearest is {nearest.matches[0].layout}"
    if nearest.scale_axis is not None:
        return f"{start}, which seems to have a scale for each index of dim {nearest.scale_axis}."
    return f"{start}, off by up to {nearest.max_error:.3g} in {nearest.differing} of its elements."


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
    If nothing matches with no `scale`, one is fitted, with a zero point: see the result's `.scale` and `.zero_point`.
    If still nothing matches, as with noise or a scale for each channel, the result is empty, and its `.inexact` ranks
    the nearest layouts by their correlation with the reference.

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
    found = _searched(memory, types, want, wanted, options, atol)
    if found:
        return found
    code_types: list[DType] = []
    if scale is None and wanted.family == "float":
        narrow = [each for each in types if each.is_integer or (each.family == "float" and each.bits <= 8)]
        code_types = _likely_types(wanted, True) if dtype is None and held == "u8" else narrow
    return _fitted_or_nearest(memory, types, code_types, want, wanted, options, atol)


def _fitted_or_nearest(
    memory: Array,
    types: list[DType],
    code_types: list[DType],
    want: Array,
    wanted: DType,
    given: dict[str, float],
    atol: float,
) -> Guess:
    """Fit a scale to the dump, read as one of `code_types`. If no layout matches even so, rank the nearest ones.

    A scale is first estimated from sorted values. Failing that, the nearest layout shows which elements belong
    together, and those give a better scale.
    """

    def labelled(found: Guess, numbers: scale_fitting.Numbers) -> Guess:
        point = int(numbers["src_zero_point"]) if "src_zero_point" in numbers else None
        return found.with_matches(lambda match: match._replace(scale=numbers["src_scale"], zero_point=point))

    def tried(dtype: DType, numbers: scale_fitting.Numbers) -> Guess:
        return labelled(_searched(memory, [dtype], want, wanted, numbers, atol), numbers)

    def is_strange(dtype: DType, numbers: scale_fitting.Numbers) -> bool:
        least, greatest = integer_range(dtype) if dtype.is_integer else (0, 0)
        return not least <= numbers.get("src_zero_point", 0) <= greatest

    estimates = [
        (dtype, each) for dtype in code_types for each in scale_fitting.estimates(items_of(memory, dtype), want, dtype)
    ]
    for dtype, estimate in sorted(estimates, key=lambda each: is_strange(*each)):
        if found := tried(dtype, estimate | given):
            return found

    all_types = dict.fromkeys([*types, *code_types])
    inexact = nearest_groups(Search(memory, dtype, want, wanted, given, atol) for dtype in all_types)
    if not inexact:
        return Guess(())
    nearest, *runners_up = inexact
    best = nearest.matches[0]
    dtype = best.layout.dtype
    if dtype in code_types and nearest.scale_axis is None:
        codes = ascontiguous(Tensor(memory[best.skip_bytes :], best.layout, exact=False), "f64")
        for fitted in scale_fitting.fitted(codes.ravel(), want.ravel(), dtype):
            numbers = fitted | given
            if found := tried(dtype, numbers):
                return found
            search = Search(memory, dtype, want, wanted, numbers, atol)
            nearest, *runners_up = map(search.measured, inexact)
            return labelled(Guess((), nearest, tuple(runners_up)), numbers)
    return Guess((), nearest, tuple(runners_up))


def _searched(
    memory: Array, types: list[DType], want: Array, wanted: DType, options: dict[str, float], atol: float
) -> Guess:
    def search(each: DType, ending: Ending, odd_header: bool) -> Guess:
        lead = len(memory) % each.itemsize * odd_header
        if odd_header and ending == "exact" and not lead:
            return Guess(())
        groups = Search(memory[lead:], each, want, wanted, options, atol).groups(ending)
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
    return Guess(())


def _likely_types(wanted: DType, quantised: bool) -> list[DType]:
    if quantised:
        names = ["s8", "u8", "s16", "u16", "s32", "s4", "u4"]
    elif wanted.family == "complex":
        names = [wanted.name, "c64", "c128"]
    else:
        names = [wanted.name, *["s32", "s8", "u8"] * wanted.is_integer, "f32", "f16", "bf16"]
    return [DTYPES[name] for name in dict.fromkeys(names)]
