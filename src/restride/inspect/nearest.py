"""Ranking layouts by how well a dump correlates with its reference, for when no layout matches exactly.

Noise or a scale for each channel leaves no value to look up, but large values still meet large ones. So every candidate
is scored by the rank correlation at a few probes. The best go on to rounds with more probes, and the last few are
correlated in full.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from restride.arrays import Array
from restride.blocks import ceil_div
from restride.inspect import candidates
from restride.inspect.candidates import Ending, Table
from restride.inspect.correlation import channel_axes, correlation, ranks, standardized
from restride.inspect.search import Group, Match, Search, placement, probes_of
from restride.layout import Layout
from restride.ops.contiguous import ascontiguous

_FIRST_PROBES = 32
_MOST_CANDIDATES = 1 << 21  # about a second of scoring; only pitches at rank 6 or 7 give more
_KEPT_OF_A_GRID = 512
_ROUNDS = ((96, 512), (384, 256))  # how many probes are scored, and how many candidates are kept
_POOL = 1 << 15  # candidates that may wait for the next round
_FINALISTS = 5
_PROMISING = 0.3  # a score at the probes
_WORTH_SHOWING = 0.5  # a full correlation
_CONVINCING = 0.9  # a full correlation that ends the search
_ENDINGS: tuple[Ending, ...] = ("exact", "trailing", "leading")


def nearest_groups(searches: Iterable[Search]) -> list[Group]:
    """Return the layouts that correlate with the reference, best first, for the likeliest of the dump's types.

    Wide types go first, because the upper half of an f32 is a bf16 that correlates just as well.
    """
    widest_first = sorted(filter(_can_correlate, searches), key=lambda search: -search.dtype.bits)
    best: list[Group] = []
    for _, of_one_width in itertools.groupby(widest_first, key=lambda search: search.dtype.bits):
        rankings = list(map(_Ranking, of_one_width))
        for ending in _ENDINGS:
            for ranking in rankings:
                groups = ranking.groups(ending)
                if groups and (not best or _is_nearer(groups[0], best[0])):
                    best = groups
            if best and _correlation_of(best[0]) >= _CONVINCING:
                return best
    return best


def _can_correlate(search: Search) -> bool:
    """4-bit types have the most candidates, so they are left out where even 16-bit elements would fit."""
    is_too_narrow = search.dtype.bits < 8 and len(search.memory) >= 2 * search.want.size
    return search.is_possible and search.want.size > 1 and not is_too_narrow


def _correlation_of(group: Group) -> float:
    assert group.correlation is not None
    return group.correlation


def _is_nearer(new: Group, old: Group) -> bool:
    """Compare two readings of a dump. Over a narrow range, f16 and bf16 correlate alike, and the error decides."""
    new_shortfall = 1 - _correlation_of(new) + 1e-4
    old_shortfall = 1 - _correlation_of(old) + 1e-4
    is_tie = max(new_shortfall, old_shortfall) < 1.25 * min(new_shortfall, old_shortfall)
    return new.max_error < old.max_error / 2 if is_tie else new_shortfall < old_shortfall


class _Ranking:
    """The candidates for one dump, read as one type. Of complex numbers, the real parts are correlated."""

    def __init__(self, search: Search) -> None:
        self.search = search
        self.want = search.unclamped.real
        self.sign = np.sign(search.options.get("src_scale", 1))
        self.probes = probes_of(self.want, _ROUNDS[-1][0])
        with np.errstate(all="ignore"):
            self.slot_ranks = ranks(search.stored.astype(search.want.dtype).real * self.sign)
        # Codes with a scale for each channel follow the reference as it is after standardising along that dim.
        views = [self.want, *[standardized(self.want, axis) for axis in channel_axes(self.want.shape)]]
        self.probe_ranks = np.stack([ranks(view[tuple(self.probes.T)]) for view in views])

    def groups(self, ending: Ending) -> list[Group]:
        scored = [*self._best_candidates(ending), *self._vendor_formats(ending)]
        finalists: list[list[Match]] = []
        for score, matches in sorted(scored, key=lambda each: -each[0]):
            same = next((each for each in finalists if placement(each[0]) == placement(matches[0])), None)
            if same is not None:
                same += matches
            elif score >= _PROMISING and len(finalists) < _FINALISTS:
                finalists.append(matches)
        groups = []
        for matches in finalists:
            values = np.asarray(ascontiguous(self.search.tensor(matches[0]), self.search.want.dtype))
            with np.errstate(all="ignore"):
                found = correlation(values.real * self.sign, self.want)
            if found.value >= _WORTH_SHOWING:
                group = self.search.group(matches, ending)
                groups.append(group._replace(correlation=found.value, scale_axis=found.scale_axis))
        return sorted(groups, key=_correlation_of, reverse=True)

    def _scores(self, offsets: Iterable[Array]) -> Array:
        """Score some candidates from their offsets at each of the first probes."""
        got = np.stack([self.slot_ranks.take(each.reshape(-1)) for each in offsets])  # [probe, candidate]
        got -= got.mean(0)
        norms = np.sqrt(np.einsum("pc,pc->c", got, got))
        products = standardized(self.probe_ranks[:, : len(got)], 0).astype(np.float32) @ got
        return np.asarray(products.max(0) / np.maximum(norms, 1e-4))

    def _round(self, tables: list[Table], probes: int, kept: int) -> tuple[Table, Array]:
        """Keep the candidates with the best scores, in that order. Of equal ones, the simplest comes first."""
        table = candidates.joined(tables, self.want.ndim)
        table = table.likeliest(len(table.start))
        if not len(table.start):
            return table, np.zeros(0)
        scores = self._scores(map(table.offsets, self.probes[:probes]))
        best = np.argsort(-scores.round(5), kind="stable")[:kept]
        best = best[scores[best] >= _PROMISING]
        return table.select(best), scores[best]

    def _best_candidates(self, ending: Ending) -> Iterator[tuple[float, list[Match]]]:
        search = self.search
        pool: list[Table] = []
        per_byte = ceil_div(8, search.dtype.bits)
        grids = list(candidates.grids(self.want.shape, search.slots, per_byte, ending, usual_only=True))
        if sum(len(grid.orders) * len(grid.start) for grid in grids) > _MOST_CANDIDATES:
            grids = [grid for grid in grids if not grid.depth]
        for grid in grids:
            scores = self._scores(grid.offsets(index, search.slots) for index in self.probes[:_FIRST_PROBES])
            cells = np.flatnonzero(scores >= _PROMISING)
            pool.append(grid.table(cells[np.argsort(-scores[cells], kind="stable")[:_KEPT_OF_A_GRID]]))
            if sum(len(table.start) for table in pool) > _POOL:
                pool = [self._round(pool, *_ROUNDS[0])[0]]
        for probes, kept in _ROUNDS:
            table, scores = self._round(pool, probes, kept)
            pool = [table]
        for _ in range(_FINALISTS):
            if not len(rows := table.alike(self.want.shape)):
                return
            yield float(scores[0]), search.matches(table, rows)
            others = np.setdiff1d(np.arange(len(scores)), rows)
            table = table.select(others)
            scores = scores[others]

    def _vendor_formats(self, ending: Ending) -> Iterator[tuple[float, list[Match]]]:
        by_layout: dict[tuple[Layout, int], list[Match]] = {}
        for match in self.search.vendor_matches(ending):
            by_layout.setdefault((match.layout, match.skip_bytes), []).append(match)
        for matches in by_layout.values():
            if self._score_of(matches[0], _FIRST_PROBES) >= _PROMISING:
                yield self._score_of(matches[0], _ROUNDS[-1][0]), matches

    def _score_of(self, match: Match, probes: int) -> float:
        return float(self._scores(self.search.offsets(match, self.probes[:probes])[:, None])[0])
