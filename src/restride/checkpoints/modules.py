"""Which of a model's tensors are the weights of Linear modules. A checkpoint does not say, so their names must."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from restride.errors import LayoutError
from restride.notation.faults import suggestion
from restride.texts import excerpt

HEAD = "lm_head"
# How the names of output heads end. One that is tied to the embedding is in no file.
TIED_HEADS = (
    *(HEAD, "lm_head.out_proj", "decoder", "proj_out", "embed_out", "output", "output_projection", "head", "ctc_head"),
    *("lm_loss", "pred_layer.proj", "unembedding_projection", "vocab_projector"),
)
_EMBEDDING = re.compile(r"(.*_)?emb(ed|edding|edder)?s?(_.*)?|wte|wpe|shared|relative_attention_bias")
_ROUTERS = ("gate", "router", "shared_expert_gate")
_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_FUSED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"), ("q_a_proj", "kv_a_proj_with_mqa")


def is_embedding(module: str) -> bool:
    return bool(_EMBEDDING.fullmatch(module.rpartition(".")[2]))


def is_expert(module: str) -> bool:
    return bool(re.search(r"\.experts\.\d+\.", module))


def reason_to_leave(module: str, rows: int, config: Mapping[str, Any]) -> str | None:
    """For a module whose weight is a matrix."""
    *parents, own = module.split(".")
    if HEAD in (*parents, own):
        return "the output head"
    if is_embedding(module):
        return "an embedding"
    if own in _ROUTERS or parents[-1:] == ["router"]:
        return "a router of experts"
    if config.get("model_type") in _WITH_CONV1D and own in ("c_attn", "q_attn", "c_fc", "c_proj"):
        return "a Conv1D, which is no Linear"
    is_in_a_layer = any(map(str.isdecimal, parents))
    return "a row for each token" if rows == config.get("vocab_size") and not is_in_a_layer else None


def matched(patterns: Sequence[str], names: Iterable[str]) -> set[str]:
    """The tensors that a pattern names: by their own names, or those of a module that they are in."""
    owners = {name: [name[: dot.start()] for dot in re.finditer(r"\.|$", name)] for name in names}
    found = set[str]()
    for pattern in patterns:
        own = {name for name, each in owners.items() if any(o == pattern or fnmatchcase(o, pattern) for o in each)}
        if not own and not fnmatchcase(HEAD, pattern):
            known = {each for name in owners.values() for each in name[:-1]}
            is_an_end = any(fnmatchcase(each, f"*.{pattern}") for each in known)
            nearest = f" Did you mean '*.{pattern}'?" if is_an_end else suggestion(pattern, known)
            raise LayoutError(
                f"--ignore {excerpt(pattern)!r} matches no module. It is a glob for a whole name, as in '*.down_proj', "
                f"and no regular expression.{excerpt(nearest)}"
            )
        found |= own
    return found


def fused_with(module: str) -> list[str]:
    """The modules that a server joins this one to, itself included."""
    parent, dot, own = module.rpartition(".")
    return [parent + dot + each for each in next((names for names in _FUSED if own in names), [own])]
