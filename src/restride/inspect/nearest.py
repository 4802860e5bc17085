"""Ranking layouts by how well a dump correlates with its reference, for when no layout matches exactly.

With noise, or with a scale for each channel, a probe has no exact value to look up. But under the right layout, large
values in the dump still line up with large values in the reference. So every candidate is scored by the rank
correlation at a few probes. The best go on to rounds with more probes, and the finalists are correlated in full.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from restride.arrays import Array
from restride.inspect import candidates
from restride.inspect.candidates import CandidateTable, LengthFit
from restride.inspect.correlation import channel_axes, correlation, ranks, standardized
from restride.inspect.search import Group, Match, Search, choose_probes, placement_of, view_dump
from restride.layout import Layout
from restride.ops.contiguous import ascontiguous


class _ScoringRound(NamedTuple):
    probe_count: int
    survivor_count: int


_GRID_ROUND = _ScoringRound(probe_count=32, survivor_count=512)  # This round is applied to each grid separately.
_TABLE_ROUNDS = (_ScoringRound(probe_count=96, survivor_count=512), _ScoringRound(probe_count=384, survivor_count=256))
_MAX_PROBES = _TABLE_ROUNDS[-1].probe_count
_MAX_CANDIDATES = 1 << 21  # Scoring these takes about a second. Only pitches at rank 6 or 7 give more.
_MAX_PENDING = 1 << 15  # The number of candidates that may wait for the next round.
_MAX_FINALISTS = 5
_MIN_PROBE_SCORE = 0.3
_MIN_REPORTED_CORRELATION = 0.5
_CONCLUSIVE_CORRELATION = 0.9  # A full correlation this high ends the search.
_FITS: tuple[LengthFit, ...] = ("exact", "trailing", "leading")

_ScoredMatches = tuple[float, list[Match]]  # A score at the probes, and matches that share a placement.


def nearest_groups(searches: Iterable[Search]) -> list[Group]:
    """Return the layouts that correlate with the reference, best first, for the likeliest of the dump's types.

    Wide types go first, because the upper half of an f32 is a bf16 that correlates just as well.
    """
    widest_first = sorted(filter(_can_correlate, searches), key=lambda search: -search.dtype.bits)
    best: list[Group] = []
    for _, searches_of_one_width in itertools.groupby(widest_first, key=lambda search: search.dtype.bits):
        rankers = [_CandidateRanker(search) for search in searches_of_one_width]
        for fit in _FITS:
            for ranker in rankers:
                groups = ranker.ranked_groups(fit)
                if groups and (not best or _is_nearer(groups[0], best[0])):
                    best = groups
            if best and _correlation_of(best[0]) >= _CONCLUSIVE_CORRELATION:
                return best
    return best


def _can_correlate(search: Search) -> bool:
    """Return whether a search is worth ranking.

    4-bit types have the most candidates, so they are left out where even 16-bit elements would fit.
    """
    is_too_narrow = search.dtype.bits < 8 and len(search.dump) >= 2 * search.reference.size
    return search.is_possible and search.reference.size > 1 and not is_too_narrow


def _correlation_of(group: Group) -> float:
    assert group.correlation is not None
    return group.correlation


def _is_nearer(new: Group, old: Group) -> bool:
    """Return whether `new` is a better reading of the dump than `old`.

    Over a narrow range of values, f16 and bf16 correlate about equally well. The error breaks such a tie.
    """
    new_shortfall = 1 - _correlation_of(new) + 1e-4
    old_shortfall = 1 - _correlation_of(old) + 1e-4
    is_tie = max(new_shortfall, old_shortfall) < 1.25 * min(new_shortfall, old_shortfall)
    return new.max_error < old.max_error / 2 if is_tie else new_shortfall < old_shortfall


class _CandidateRanker:
    """Scores the candidates for one dump, read as one type. For complex numbers, only the real parts are used."""

    def __init__(self, search: Search) -> None:
        self.search = search
        self.reference = search.reference.real
        self.scale_sign = np.sign(search.scale)
        self.probes = choose_probes(self.reference, _MAX_PROBES)
        with np.errstate(all="ignore"):
            self.slot_ranks = ranks(search.slot_values.astype(search.reference.dtype).real * self.scale_sign)
        # Codes that have a scale for each channel correlate with the reference standardised along that dimension.
        variants = [self.reference, *[standardized(self.reference, axis) for axis in channel_axes(search.shape)]]
        self.probe_ranks = np.stack([ranks(variant[tuple(self.probes.T)]) for variant in variants])  # [variant, probe]

    def ranked_groups(self, fit: LengthFit) -> list[Group]:
        """Correlate the finalists in full, and return those that are good enough to report, best first."""
        search = self.search
        groups = []
        for matches in self._finalists(fit):
            values = np.asarray(ascontiguous(view_dump(search.dump, matches[0]), search.reference.dtype))
            with np.errstate(all="ignore"):
                result = correlation(values.real * self.scale_sign, self.reference)
            if result.value >= _MIN_REPORTED_CORRELATION:
                group = search.make_group(matches, fit)
                groups.append(group._replace(correlation=result.value, scale_axis=result.scale_axis))
        return sorted(groups, key=_correlation_of, reverse=True)

    def _finalists(self, fit: LengthFit) -> list[list[Match]]:
        """Return the best few placements, each with all its matches, among the candidates and the vendors' formats."""
        scored = [*self._best_candidates(fit), *self._best_vendor_formats(fit)]
        finalists: list[list[Match]] = []
        for score, matches in sorted(scored, key=lambda scored_matches: -scored_matches[0]):
            placement = placement_of(matches[0])
            equivalent = next((finalist for finalist in finalists if placement_of(finalist[0]) == placement), None)
            if equivalent is not None:
                equivalent.extend(matches)
            elif score >= _MIN_PROBE_SCORE and len(finalists) < _MAX_FINALISTS:
                finalists.append(matches)
        return finalists

    def _best_candidates(self, fit: LengthFit) -> Iterator[_ScoredMatches]:
        """Run every round on the enumerated candidates, and yield the best placements in order."""
        pending = self._run_grid_round(fit)
        for scoring_round in _TABLE_ROUNDS:
            table, scores = self._run_table_round(pending, scoring_round)
            pending = [table]
        for _ in range(_MAX_FINALISTS):
            if not table.row_count:
                return
            rows = table.rows_equivalent_to_first(self.search.shape)
            yield float(scores[0]), self.search.matches_of(table, rows)
            other_rows = np.setdiff1d(np.arange(table.row_count), rows)
            table = table.select(other_rows)
            scores = scores[other_rows]

    def _run_grid_round(self, fit: LengthFit) -> list[CandidateTable]:
        """Score every candidate at the first probes, and return the best of each grid."""
        search = self.search
        grids = list(candidates.grids(search.shape, search.slots, search.slots_per_byte, fit, usual_only=True))
        if sum(grid.cell_count for grid in grids) > _MAX_CANDIDATES:
            grids = [grid for grid in grids if not grid.pitch_depth]
        pending: list[CandidateTable] = []
        for grid in grids:
            scores = self._scores(grid.offsets(index, search.slots) for index in self.probes[: _GRID_ROUND.probe_count])
            cells = np.flatnonzero(scores >= _MIN_PROBE_SCORE)
            best_first = cells[np.argsort(-scores[cells], kind="stable")]
            pending.append(grid.to_table(best_first[: _GRID_ROUND.survivor_count]))
            if sum(table.row_count for table in pending) > _MAX_PENDING:
                survivors, _ = self._run_table_round(pending, _TABLE_ROUNDS[0])
                pending = [survivors]
        return pending

    def _run_table_round(
        self, tables: list[CandidateTable], scoring_round: _ScoringRound
    ) -> tuple[CandidateTable, Array]:
        """Return the best candidates and their scores, best first. Among equal scores, the simplest comes first."""
        table = CandidateTable.concatenate(tables, self.reference.ndim)
        table = table.simplest(table.row_count)
        if not table.row_count:
            return table, np.zeros(0)
        scores = self._scores(map(table.offsets, self.probes[: scoring_round.probe_count]))
        best_rows = np.argsort(-scores.round(5), kind="stable")[: scoring_round.survivor_count]
        best_rows = best_rows[scores[best_rows] >= _MIN_PROBE_SCORE]
        return table.select(best_rows), scores[best_rows]

    def _best_vendor_formats(self, fit: LengthFit) -> Iterator[_ScoredMatches]:
        """Yield the vendors' formats that score well at the first probes, each with its score at all the probes."""
        matches_by_layout: dict[tuple[Layout, int], list[Match]] = {}
        for match in self.search.vendor_matches(fit):
            matches_by_layout.setdefault((match.layout, match.skip_bytes), []).append(match)
        for matches in matches_by_layout.values():
            if self._score_match(matches[0], _GRID_ROUND.probe_count) >= _MIN_PROBE_SCORE:
                yield self._score_match(matches[0], _MAX_PROBES), matches

    def _score_match(self, match: Match, probe_count: int) -> float:
        offsets = self.search.offsets(match, self.probes[:probe_count])
        return float(self._scores(offsets[:, None])[0])

    def _scores(self, offsets_by_probe: Iterable[Array]) -> Array:
        """Return each candidate's rank correlation with the variant of the reference that suits it best.

        `offsets_by_probe` gives the candidates' offsets for the first probe, then for the second, and so on.
        """
        dump_ranks = np.stack([self.slot_ranks.take(offsets.reshape(-1)) for offsets in offsets_by_probe])
        dump_ranks -= dump_ranks.mean(0)  # [probe, candidate]
        norms = np.sqrt(np.einsum("pc,pc->c", dump_ranks, dump_ranks))
        reference_ranks = standardized(self.probe_ranks[:, : len(dump_ranks)], axis=0).astype(np.float32)
        products = reference_ranks @ dump_ranks  # [variant, candidate]
        return np.asarray(products.max(0) / np.maximum(norms, 1e-4))
