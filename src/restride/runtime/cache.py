"""The in-memory cache of plans, which is bounded both in entries and in bytes.

The cache has two generations. A hit in the young generation is a single dictionary look-up, with no bookkeeping. When
the young generation is full it becomes the old generation, whose previous entries are dropped. A hit in the old
generation moves the entry back, so a plan that is in use stays.

The entry point's tables are here too. Launches hold copies of programs, so they are dropped with each generation. A
launch that is still in use is soon stored again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

MOST_PLANS = 1024  # in each generation
MOST_BYTES = 64 << 20  # in each generation
LAUNCH_SLOTS = 4096
FAMILY_SLOTS = 512
ENTRY_BYTES = 3 << 10  # the Python objects of one prepared call, as tracemalloc counts them


class Sized(Protocol):
    @property
    def nbytes(self) -> int:
        """An estimate of the memory that this value keeps alive."""


Value = TypeVar("Value", bound=Sized)
Key = tuple[Any, ...]
Table = list[tuple[Any, ...] | None]  # See `entry_abi.KeyHeader`. Its length never changes.


class PlanCache(dict[Key, Any]):
    """The young generation. It takes no lock: two threads that miss together both make a value, and either will do."""

    def __init__(self) -> None:
        self.old: dict[Key, Any] = {}
        self.nbytes = 0  # of the young generation
        self.misses = 0
        self.launches: Table = [None] * LAUNCH_SLOTS
        self.families: Table = [None] * FAMILY_SLOTS
        self._candidates: dict[bytes, tuple[Any, ...]] = {}

    def candidate(self, family: tuple[Any, ...]) -> tuple[Any, ...]:
        """Remember a family that has no template, and return the first that was given with its structure.

        Many structures are met only once. In the table of families they would evict templates that are in use.
        """
        if len(self._candidates) >= FAMILY_SLOTS:
            self._candidates.clear()
        return self._candidates.setdefault(family[0], family)

    def add(self, key: Key, make: Callable[[], Value]) -> Value:
        """Return the value of a key that the young generation lacks, making it unless the old generation has it."""
        value: Value | None = self.old.pop(key, None)
        if value is None:
            self.misses += 1
            value = make()
        if len(self) >= MOST_PLANS or self.nbytes + value.nbytes > MOST_BYTES:
            self._start_generation(old=self.copy())
        self.nbytes += value.nbytes
        self[key] = value
        return value

    def forget(self) -> None:
        self.families[:] = [None] * FAMILY_SLOTS
        self._candidates.clear()
        self._start_generation(old={})

    def _start_generation(self, old: dict[Key, Any]) -> None:
        self.old = old
        self.clear()
        self.launches[:] = [None] * LAUNCH_SLOTS
        self.nbytes = 0


plans = PlanCache()
forget_plans = plans.forget


def cached(make: Callable[..., Value], *arguments: Any) -> Value:
    """Return `make(*arguments)`, which is made once for equal arguments."""
    key = make, *arguments
    value: Value = plans.get(key) or plans.add(key, lambda: make(*arguments))
    return value
