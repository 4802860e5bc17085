"""Work that reduces over each row and then maps it, and how that falls into passes over the row.

A formula names its outputs' terms, and everything else follows from those. A term is computed in the first stage in
which it can be, and is carried from there to its last use. So `exp(x - top) / sum`, where `top` is `greatest(x)` and
`sum` the total of those exponentials, has three stages:

    stage    holds for each row    reduces    keeps for each element    writes
    0                              top        x
    1        top                   sum        exp(x - top)
    2        sum                                                        the quotient
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from restride.arithmetic.terms import ARRAYS, Scope, Term, element, exp, row
from restride.support.lazy import lazy

DIAGONAL = "diagonal"  # an input that no memory holds: bools that are true on the diagonal and below it

_CHEAP = ("element", "multiply", "subtract", "and", "abs")


class Stage(NamedTuple):
    held: tuple[Term, ...]  # for each row: what this stage or a later one uses, and is known by now
    reductions: tuple[Term, ...]
    kept: tuple[Term, ...]  # for each element: what is left for the next stage
    inputs: tuple[str, ...]  # of which it reads elements
    outputs: dict[str, Term]


@dataclass(frozen=True)
class Formula:
    """Its name is all that tells it from another.

    An output is written for each element or for each row, as its term varies. `hidden` is the result for an element
    above the diagonal. It is given only if such an element adds nothing to any reduction, and so can go unread.
    """

    name: str
    outputs: Mapping[str, Term] = field(compare=False, repr=False)
    hidden: Term | None = field(default=None, compare=False, repr=False)

    @lazy
    def terms(self) -> list[Term]:
        """Each once, after its operands."""
        return list(dict.fromkeys(part for result in self.results for part in result.parts()))

    @lazy
    def inputs(self) -> dict[str, Scope]:
        return {term.name: term.scope for term in self.terms if term.operation in ARRAYS}

    @lazy
    def arrays(self) -> dict[str, Scope]:
        """The outputs, and then the inputs."""
        return {name: term.scope for name, term in self.outputs.items()} | self.inputs

    @lazy
    def reductions(self) -> list[Term]:
        return [term for term in self.terms if term.reduces]

    @lazy
    def maps(self) -> bool:
        """Whether it writes anything for each element."""
        return any(term.scope is Scope.ELEMENT for term in self.outputs.values())

    @lazy
    def only_compares(self) -> bool:
        """Whether all that it asks of elements is their peaks, which their bits show with no decoding."""
        asked = {term.operation for term in self.terms if term.scope is Scope.ELEMENT or term.reduces}
        return asked <= {"element", "abs", "negative", "finite or zero", "peak"}

    @lazy
    def may_be_cut(self) -> bool:
        """Whether it can be done `in_chunks`, which know nothing of an element's place in its row."""
        return all(term.operation != "place" for term in self.terms)

    @property
    def results(self) -> list[Term]:
        return [*self.outputs.values(), *filter(None, [self.hidden])]

    @lazy
    def in_chunks(self) -> tuple[Formula, Formula, Formula]:
        """Three formulas that do its work on a row that is cut into chunks.

        The first takes each chunk for a row, and only writes its reductions. The second takes those for the elements of
        a row, and reduces them in turn. The third maps each chunk, given the reductions of the whole row. A formula
        that maps nothing has no need of that: its second writes its own outputs.
        """
        names = {term: f"reduction {k}" for k, term in enumerate(self.reductions)}
        merged = dict[Term, Term]()
        for term, name in names.items():
            own = element(f"{name} of chunks")
            if term.shift:
                own *= exp(element(f"{names[term.shift]} of chunks") - merged[term.shift])
            merged[term] = Term(term.operation, (own,), shift=term.shift and merged[term.shift])
        known = {term: row(name) for term, name in names.items()}
        mapped = {name: term.replacing(known) for name, term in self.outputs.items()}
        wanted = {name: term for term, name in names.items()} if self.maps else self.outputs
        return (
            Formula(f"{self.name}, reducing chunks", {name: term for term, name in names.items()}, self.hidden),
            Formula(f"{self.name}, merging chunks", {name: term.replacing(merged) for name, term in wanted.items()}),
            Formula(f"{self.name}, mapping chunks", mapped, self.hidden and self.hidden.replacing(known)),
        )


@functools.cache
def stages_of(formula: Formula, rereads: bool) -> list[Stage]:
    """With `rereads`, a term is computed at each use, unless it is dear and a reduction needs it anyway."""
    reduced = {part for term in formula.reductions for part in term.parts()}
    count = max(result.stage for result in formula.results) + 1
    last_use, inputs = dict[Term, int](), [dict[str, None]() for _ in range(count)]

    def use(term: Term, stage: int) -> None:
        last_use[term] = max(stage, last_use.get(term, 0))
        if term.scope is Scope.ROW:  # it is computed between stages, from what the earlier one has
            stage = term.stage - 1
        elif rereads and (_is_cheap(term) or term not in reduced):
            del last_use[term]
        else:
            stage = term.stage
        if term.operation == "element":
            inputs[stage][term.name] = None
        for each in term.operands:
            use(each, stage)

    def alive(scope: Scope, since: int, until: int) -> tuple[Term, ...]:
        return tuple([t for t, last in last_use.items() if t.scope is scope and t.stage <= since and until <= last])

    for term in formula.outputs.values():
        use(term, term.stage - (term.scope is Scope.ROW))
    if formula.hidden:
        use(formula.hidden, count - 1)
    return [
        Stage(
            alive(Scope.ROW, stage, stage),
            tuple([term for term in formula.reductions if term.stage == stage + 1]),
            alive(Scope.ELEMENT, stage, stage + 1),
            tuple(inputs[stage]),
            {name: term for name, term in formula.outputs.items() if term.stage == stage},
        )
        for stage in range(count)
    ]


def _is_cheap(term: Term) -> bool:
    return term.scope is not Scope.ELEMENT or (term.operation in _CHEAP and all(map(_is_cheap, term.operands)))
