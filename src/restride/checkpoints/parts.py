"""What a convention reads: a stranger's config and a weight's tensors. Each is checked as it is asked for."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from restride.errors import LayoutError
from restride.files.entry import Entry
from restride.files.reading import source_of
from restride.ops.contiguous import ascontiguous
from restride.ops.reorder import reorder
from restride.tensor import Tensor
from restride.texts import excerpt

Choice = TypeVar("Choice")


def not_understood(key: str, value: object, known: Sequence[object] = ()) -> LayoutError:
    offer = f"only {', '.join(map(json.dumps, known))}" if known else "not that"
    return LayoutError(f"Its {key} is {excerpt(json.dumps(value))}, and restride decodes {offer}.")


class Settings:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values, self.get = values, values.get

    def inner(self, key: str) -> Settings:
        if not isinstance(found := self.get(key), dict):
            raise not_understood(key, found)
        return Settings(found)

    def values(self) -> list[Settings]:
        return [*map(self.inner, self._values)]

    def choice(self, key: str, known: Sequence[Choice], default: Choice | None = None) -> Choice:
        """Text may be in any letter case."""
        found = default if self.get(key) is None else self.get(key)
        if (wanted := found.lower() if isinstance(found, str) else found) not in known:
            raise not_understood(key, found, known)
        return known[known.index(wanted)]

    def refuse(self, *keys: str) -> None:
        """Features that are not decoded, and so must be absent, empty or false."""
        for key in filter(self.get, keys):
            raise not_understood(key, self.get(key))

    def size(self, key: str) -> int:
        """Of a group, or -1."""
        if type(found := self.get(key)) is not int or not (found > 0 or found == -1):
            raise not_understood(key, found)
        return found

    def sizes(self, key: str) -> tuple[int, int]:
        """Of a block."""
        match found := self.get(key):
            case [int(rows), int(cols)] if min(rows, cols) > 0:
                return rows, cols
        raise not_understood(key, found)


class Parts:
    """The tensors of the weight `name`, by their endings. It notes each that is asked for, so none goes unaccounted.

    For `up.weight`, the ending "" is `up.weight` itself, "_scale" is `up.weight_scale`, and ".scales" is `up.scales`.
    """

    def __init__(self, name: str, entries: Mapping[str, Entry]) -> None:
        self.name, self._entries, self.used = name, entries, set[str]()

    def _named(self, ending: str) -> str:
        return (self.name.removesuffix(".weight") if ending.startswith(".") else self.name) + ending

    def __contains__(self, ending: str) -> bool:
        return self._named(ending) in self._entries

    def pass_over(self, ending: str) -> None:
        self.used.add(self._named(ending))

    def tensor(self, ending: str, *types: str, rank: int | None = None) -> Tensor:
        """Mapped, and row-major."""
        if (entry := self._entries.get(name := self._named(ending))) is None:
            raise LayoutError(f"Its tensor {excerpt(name)!r} is missing.")
        self.used.add(name)
        tensor = source_of(entry).tensor
        if (types and tensor.dtype not in types) or rank not in (None, tensor.ndim):
            wanted = " or ".join(types) + f" in {rank} dims" * (rank is not None)
            raise LayoutError(f"{entry} is {tensor.layout}, where {wanted.strip()} is expected.")
        return reorder(tensor) if entry.note else tensor

    def number(self, ending: str) -> float:
        numbers = ascontiguous(self.tensor(ending, "f32", "bf16", "f16"), "f32").reshape(-1)[:2].tolist()
        if len(numbers) != 1 or not 0 < abs(numbers[0]) < math.inf:
            raise LayoutError(f"{excerpt(self._named(ending))!r} must be one finite number, and not 0.")
        return float(numbers[0])

    def sizes(self, ending: str) -> tuple[int, int]:
        return Settings({"weight_shape": self.tensor(ending, "s64", "s32").unpack().tolist()}).sizes("weight_shape")
