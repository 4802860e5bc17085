"""What a convention is made from: a quantisation config and a weight's tensors, both checked as they are read."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from restride.checkpoints.weights import Decodable
from restride.errors import LayoutError
from restride.files.entry import TensorEntry
from restride.files.reading import map_tensor
from restride.ops.contiguous import ascontiguous
from restride.ops.reorder import reorder
from restride.support.texts import excerpt
from restride.tensor import Tensor

Choice = TypeVar("Choice")

F8 = ("f8_e4m3", "f8_e5m2", "f8_e4m3fnuz", "f8_e5m2fnuz")
# Globs for the tensors with which a server quantises a Linear's input, its output, and attention.
INPUT_SCALES = ("*.input_scale", "*.input_global_scale", "*.input_zero_point")
OUTPUT_SCALES = ("*.output_scale", "*.output_global_scale", "*.output_zero_point")
KV_SCALES = ("*.[qkv]_scale", "*.[qkv]_global_scale", "*.[qkv]_zero_point", "*.kv_scale", "*.prob_scale")


class Convention(NamedTuple):
    """How a checkpoint stores its weights."""

    marks: Mapping[str, str]  # maps the suffix of a tensor that reveals a weight to the suffix of that weight's name
    describe: Callable[[Parts], Decodable]  # returns a weight as views of its tensors
    dropped: tuple[str, ...] = ()  # globs for the scales of activations that the config accounts for
    selects: Callable[[Parts], bool] = lambda parts: True  # whether a marked weight is quantised
    transposes_conv1d: bool = True  # whether GPT-2's Conv1D, which is [in, out], is stored as a Linear


def not_understood(key: str, value: object, known: Sequence[object] = ()) -> LayoutError:
    offer = f"only {', '.join(map(json.dumps, known))}" if known else "not that"
    return LayoutError(f"Its {key} is {excerpt(json.dumps(value))}, and restride decodes {offer}.")


def compiled(key: str, pattern: str) -> re.Pattern[str]:
    """Compile a regular expression that the setting `key` holds."""
    try:
        return re.compile(pattern)
    except re.error:
        raise not_understood(key, pattern) from None


class Settings:
    """A quantisation config, or an object within one. A null is the same as an absent key."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self.get = values.get

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def without(self, key: str) -> Settings:
        return Settings({each: value for each, value in self._values.items() if each != key})

    def updated(self, overrides: Settings) -> Settings:
        return Settings(
            {**self._values, **{key: value for key, value in overrides._values.items() if value is not None}}
        )

    def allow_only(self, *keys: str) -> None:
        """Refuse any other key, unless its value is null or empty."""
        allowed = set(keys)
        for key, value in self._values.items():
            if key not in allowed and value not in (None, {}, []):
                raise LayoutError(
                    f"Its config sets {excerpt(json.dumps(key))} to {excerpt(json.dumps(value))}, and restride does "
                    "not know what that does to the weights. If you know that it does nothing to them, remove the key."
                )

    def each(self, key: str) -> list[Settings]:
        """Return the objects of a setting that is null, one object or a list of objects."""
        found = self.get(key) or []
        return [Settings({key: item}).inner(key) for item in (found if isinstance(found, list) else [found])]

    def inner(self, key: str) -> Settings:
        if not isinstance(found := self.get(key), dict):
            raise not_understood(key, found)
        return Settings(found)

    def values(self) -> list[Settings]:
        return [*map(self.inner, self._values)]

    def choice(self, key: str, known: Sequence[Choice], default: Choice | None = None) -> Choice:
        """Return the setting, which must be one of `known`. Text may be in any letter case."""
        found = default if self.get(key) is None else self.get(key)
        if (wanted := found.lower() if isinstance(found, str) else found) not in known:
            raise not_understood(key, found, known)
        return known[known.index(wanted)]

    def refuse(self, *keys: str) -> None:
        """Refuse features that are not decoded, unless they are absent, empty or false."""
        for key in filter(self.get, keys):
            raise not_understood(key, self.get(key))

    def size(self, key: str) -> int:
        """Return the size of a group, where -1 means a whole dim."""
        if type(found := self.get(key)) is not int or not (found > 0 or found == -1):
            raise not_understood(key, found)
        return found

    def sizes(self, key: str) -> tuple[int, int]:
        """Return the two extents of a block or a matrix."""
        match found := self.get(key):
            case [int(rows), int(cols)] if min(rows, cols) > 0:
                return rows, cols
        raise not_understood(key, found)


class Parts:
    """The tensors of the weight `name`, by their endings. `used` records those that were asked for.

    For `mlp.up.weight`, the ending "" is that tensor itself, "_scale" is `mlp.up.weight_scale`, ".scales" is
    `mlp.up.scales`, and "..act.scales" is `mlp.act.scales`. `role` is the module's, if the architecture is known.
    """

    def __init__(self, name: str, entries: Mapping[str, TensorEntry], role: str | None = None) -> None:
        self.name = name
        self.module = name.removesuffix(".weight")
        self.is_of_module = name.endswith(".weight")  # a stack of experts is a bare parameter
        self.role = role
        self.used = set[str]()
        self._entries = entries

    def _named(self, ending: str) -> str:
        if ending.startswith(".."):
            return self.module.rpartition(".")[0] + ending[1:]
        return (self.module if ending.startswith(".") else self.name) + ending

    def __contains__(self, ending: str) -> bool:
        return self._named(ending) in self._entries

    def holds(self, ending: str, *types: str) -> bool:
        """Return whether the tensor exists and has one of these types."""
        return ending in self and self._entries[self._named(ending)].dtype in types

    def pass_over(self, ending: str) -> None:
        self.used.add(self._named(ending))

    def tensor(self, ending: str, *types: str, rank: int | None = None) -> Tensor:
        """Return the tensor, mapped and row-major. It must have one of `types`, if any are given."""
        if (entry := self._entries.get(name := self._named(ending))) is None:
            raise LayoutError(f"Its tensor {excerpt(name)!r} is missing.")
        self.used.add(name)
        tensor = map_tensor(entry).tensor
        if (types and tensor.dtype not in types) or rank not in (None, tensor.ndim):
            wanted = " or ".join(types) + f" in {rank} dims" * (rank is not None)
            raise LayoutError(f"{entry} is {tensor.layout}, where {wanted.strip()} is expected.")
        return reorder(tensor) if entry.layout_metadata else tensor

    def number(self, ending: str) -> float:
        numbers = ascontiguous(self.tensor(ending, "f32", "bf16", "f16"), "f32").reshape(-1)[:2].tolist()
        if len(numbers) != 1 or not 0 < abs(numbers[0]) < math.inf:
            raise LayoutError(f"{excerpt(self._named(ending))!r} must be one finite number, and not 0.")
        return float(numbers[0])

    def sizes(self, ending: str) -> tuple[int, int]:
        return Settings({"weight_shape": self.tensor(ending, "s64", "s32").unpack().tolist()}).sizes("weight_shape")
