"""The role of each module of a known architecture, and how the loaders treat it.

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
"""The role of a module in its model.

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


def pattern_of(name: str, prefixes: Sequence[str] = ()) -> str:
    """Return a name without any of `prefixes`, and with `*` in place of each index."""
    return _INDEX.sub("*", without_prefix(name, prefixes))


@dataclass(frozen=True)
class Architecture:
    """One row of `architectures.json`."""

    model_type: str
    # The names of the base model within the model classes that have a head.
    prefixes: Sequence[str] = ()
    # The role of each pattern.
    roles: Mapping[str, Role] = field(default_factory=dict)
    # For a pattern of the checkpoint, the patterns under which transformers loads it.
    renamed: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # For a stack of experts that quantisation splits, the names of the Linears that each expert becomes.
    unstacked: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Parts of the names of the tensors that the model keeps in f32.
    in_f32: Sequence[str] = ()
    # The presets in which a tiny model did not load or run correctly.
    fails_in_transformers: Sequence[str] = ()
    runs_in_vllm: bool = False
    # For the last name of a module that vLLM fuses with its siblings, the name of the fused module.
    fused: Mapping[str, str] = field(default_factory=dict)
    # The patterns of the Linears for whose scales vLLM has no parameter.
    plain_in_vllm: Sequence[str] = ()
    # In a multimodal row, the model type of the language model that the row was generated with.
    text_model: str = ""

    def pattern_of(self, module: str) -> str:
        return pattern_of(module, self.prefixes)

    def role_of(self, module: str) -> Role | None:
        return self.roles.get(self.pattern_of(module))

    def needs_f32(self, tensor: str) -> bool:
        return any(re.search(rf"(^|\.){re.escape(part)}($|\.)", tensor) for part in self.in_f32)

    def is_plain_in_vllm(self, module: str) -> bool:
        return self.pattern_of(module) in self.plain_in_vllm

    def aliases(self, module: str) -> list[str]:
        """List a module's own name, and the names under which transformers loads it."""
        names = [module]
        for pattern in self.renamed.get(pattern_of(module), ()):
            indices = [part for part in module.split(".") if part == "*" or part.isdecimal()]
            names.append(pattern.replace("*", "{}").format(*indices, *["*"] * pattern.count("*")))
        return names

    def fused_name(self, module: str) -> str | None:
        """Return the name of the module that vLLM fuses this module into, or None if vLLM does not fuse it."""
        parent, dot, leaf = module.rpartition(".")
        return parent + dot + self.fused[leaf] if leaf in self.fused else None

    def fused_with(self, module: str) -> list[str]:
        """List the modules that vLLM fuses with this module, including itself. The model may lack some of them."""
        parent, dot, leaf = module.rpartition(".")
        parts = [part for part, fused_leaf in self.fused.items() if fused_leaf == self.fused.get(leaf)]
        return [parent + dot + part for part in parts or [leaf]]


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
    architecture = Architecture(model_type, **fields)
    text_config = config.get("text_config")
    if not architecture.text_model or not isinstance(text_config, Mapping):
        return architecture
    if text_config.get("model_type", architecture.text_model) == architecture.text_model:
        return architecture
    return _with_text_model(architecture, architecture_of(text_config))


def _with_text_model(multimodal: Architecture, text: Architecture | None) -> Architecture | None:
    """Adapt a multimodal row to another language model, or return None if the row does not apply to it.

    A model such as LLaVA takes any language model. Its row applies to those that load with no renaming or merging.
    """
    if text is None or text.renamed or not {"expert", "stacked", "conv1d"}.isdisjoint(text.roles.values()):
        return None
    failing_presets = [*multimodal.fails_in_transformers, *text.fails_in_transformers]
    return replace(multimodal, fails_in_transformers=failing_presets, fused={**multimodal.fused, **text.fused})
