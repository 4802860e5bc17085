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
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Role = Literal["linear", "expert", "encoder", "head", "router", "embedding", "conv1d", "stacked", "other"]
"""What a module is.

linear      a Linear in the model's layers
expert      a Linear of one expert. transformers stacks these as it loads them, unless the row has `unstacked`.
encoder     a Linear of a multimodal model outside its language model, as in a vision tower or a projector
head        a Linear outside the layers, such as the output head or a pooler, or one that is tied
router      the matrix that chooses the experts of a mixture
embedding   a look-up table
conv1d      GPT-2's Conv1D, which is a Linear stored as [in, out]
stacked     a module that holds the weights of all the experts of a mixture in one tensor each
other       any other module that has a matrix, or a Linear that transformers keeps in f32, splits or permutes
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
    unstacked: Mapping[str, Sequence[str]] = field(
        default_factory=dict
    )  # stacks that become these Linears if quantised
    in_f32: Sequence[str] = ()  # parts of the names of the tensors that the model keeps in f32
    fails_in_transformers: Sequence[str] = ()  # the presets in which a tiny model did not load or run correctly
    runs_in_vllm: bool = False
    fused: Mapping[str, str] = field(default_factory=dict)  # vLLM's joined module, by the last name of each part
    plain_in_vllm: Sequence[str] = ()  # the patterns of Linears for whose scales vLLM has no parameter
    text_model: str = ""  # the model type of the language model that a multimodal row was generated with

    def pattern_of(self, module: str) -> str:
        return pattern_of(module, self.prefixes)

    def role_of(self, module: str) -> Role | None:
        return self.roles.get(self.pattern_of(module))

    def needs_f32(self, tensor: str) -> bool:
        return any(re.search(rf"(^|\.){re.escape(part)}($|\.)", tensor) for part in self.in_f32)

    def is_plain_in_vllm(self, module: str) -> bool:
        return self.pattern_of(module) in self.plain_in_vllm

    def names_of(self, module: str) -> list[str]:
        """List a module's own name, and the names under which transformers loads it."""
        names = [module]
        for pattern in self.renamed.get(pattern_of(module, ()), ()):
            indices = [part for part in module.split(".") if part == "*" or part.isdecimal()]
            names.append(pattern.replace("*", "{}").format(*indices, *["*"] * pattern.count("*")))
        return names

    def fused_name(self, module: str) -> str | None:
        """Return the name of the module that vLLM makes of this one and its siblings."""
        parent, dot, own = module.rpartition(".")
        return parent + dot + self.fused[own] if own in self.fused else None

    def fused_with(self, module: str) -> list[str]:
        """List the modules that vLLM joins with this one if they exist, itself included."""
        parent, dot, own = module.rpartition(".")
        parts = [part for part, whole in self.fused.items() if whole == self.fused.get(own)]
        return [parent + dot + part for part in parts or [own]]


@functools.cache
def _table() -> dict[str, Any]:
    text = importlib.resources.files(__package__).joinpath("architectures.json").read_text(encoding="utf-8")
    return dict(json.loads(text)["architectures"])


def model_types() -> list[str]:
    return list(_table())


def architecture_of(config: Mapping[str, Any]) -> Architecture | None:
    """Look up a model by its config. Return None if its architecture is unknown."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _table():
        return None
    row = _table()[model_type]
    roles = {pattern: role for role, patterns in row["roles"].items() for pattern in patterns}
    fields: dict[str, Any] = row | {"roles": roles}
    found = Architecture(model_type, **fields)
    text = config.get("text_config")
    has_other_text_model = isinstance(text, Mapping) and text.get("model_type", found.text_model) != found.text_model
    return _with_text_model(found, architecture_of(text or {})) if found.text_model and has_other_text_model else found


def _with_text_model(outer: Architecture, text: Architecture | None) -> Architecture | None:
    """A model such as LLaVA takes any language model. Its row holds for one that loads with no renaming or merging."""
    if text is None or text.renamed or not {"expert", "stacked", "conv1d"}.isdisjoint(text.roles.values()):
        return None
    fails = [*outer.fails_in_transformers, *text.fails_in_transformers]
    return replace(outer, fails_in_transformers=fails, fused={**outer.fused, **text.fused})
