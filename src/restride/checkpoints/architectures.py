"""What each module of a known architecture is, and how the loaders treat it.

A checkpoint names its tensors, but does not say which are Linear weights. `architectures.json` says so, for each
`model_type`. `tools/architectures` generates that file from transformers' models and from vLLM's source.

The file names modules by patterns. A pattern has `*` for each index, and leaves out the base model's prefix:

>>> llama = architecture_of({"model_type": "llama"})
>>> llama.pattern_of("model.layers.7.mlp.up_proj")
'layers.*.mlp.up_proj'
>>> [llama.role_of(module) for module in ("model.layers.7.mlp.up_proj", "lm_head", "model.adapter")]
['linear', 'head', None]
"""

from __future__ import annotations

import functools
import importlib.resources
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["linear", "expert", "encoder", "head", "router", "embedding", "conv1d", "stacked", "other"]
"""What a module is.

linear      a Linear in the model's layers
expert      a Linear of one expert, which transformers merges with the other experts' as it loads them
encoder     a Linear of a multimodal model outside its language model, as in a vision tower or a projector
head        a Linear outside the layers, such as the output head or a pooler, or one that is tied
router      the matrix that chooses the experts of a mixture
embedding   a look-up table
conv1d      GPT-2's Conv1D, which is a Linear stored as [in, out]
stacked     a module that holds the weights of all the experts of a mixture in one tensor each
other       any other module that has a matrix, or a Linear that transformers splits or permutes as it loads it
"""

_INDEX = re.compile(r"(?<![^.])[0-9]+(?![^.])")


def without_prefix(name: str, prefixes: Sequence[str]) -> str:
    first, _, rest = name.partition(".")
    return rest if rest and first in prefixes else name


def pattern_of(name: str, prefixes: Sequence[str]) -> str:
    return _INDEX.sub("*", without_prefix(name, prefixes))


@dataclass(frozen=True)
class Architecture:
    model_type: str
    prefixes: Sequence[str] = ()  # the names of the base model within the models that have a head
    roles: Mapping[str, Role] = field(default_factory=dict)  # by pattern
    renamed: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the patterns under which transformers loads it
    in_f32: Sequence[str] = ()  # parts of the names of the tensors that the model keeps in f32
    fails_in_transformers: Sequence[str] = ()  # the presets in which a tiny model did not load or run correctly
    runs_in_vllm: bool = False
    fused: Sequence[Sequence[str]] = ()  # the last names of sibling modules that vLLM joins into one
    plain_in_vllm: Sequence[str] = ()  # the patterns of Linears for whose scales vLLM has no parameter

    def pattern_of(self, module: str) -> str:
        return pattern_of(module, self.prefixes)

    def role_of(self, module: str) -> Role | None:
        return self.roles.get(self.pattern_of(module))

    def needs_f32(self, tensor: str) -> bool:
        return any(re.search(rf"(^|\.){re.escape(part)}($|\.)", tensor) for part in self.in_f32)

    def fused_with(self, module: str) -> list[str]:
        """List the modules that vLLM joins with this one, itself included."""
        parent, dot, own = module.rpartition(".")
        names = dict.fromkeys([name for group in self.fused if own in group for name in group] or [own])
        return [parent + dot + name for name in names]


@functools.cache
def _table() -> dict[str, Any]:
    text = importlib.resources.files(__package__).joinpath("architectures.json").read_text(encoding="utf-8")
    return dict(json.loads(text)["architectures"])


def model_types() -> list[str]:
    return list(_table())


def architecture_of(config: Mapping[str, Any]) -> Architecture | None:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _table():
        return None
    return from_row(model_type, _table()[model_type])


def from_row(model_type: str, row: Mapping[str, Any]) -> Architecture:
    """Read one row of the file, which lists the patterns of each role."""
    roles = {pattern: role for role, patterns in row["roles"].items() for pattern in patterns}
    fields: dict[str, Any] = {**row, "roles": roles}
    return Architecture(model_type, **fields)
