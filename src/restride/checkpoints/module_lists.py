r"""The `ignore` and `targets` lists of a compressed-tensors config.

A loader matches these lists against its own names for the modules, which may differ from the checkpoint's. A Linear
that `ignore` misses is taken for quantised, and loads with no scale and no error. So a list has two kinds of entry:

- each module's name in the checkpoint, which vLLM renames as it does the weights;
- a regular expression for the end of each name that the module has in a loader. The end is the shortest that no module
  outside the list shares, so it survives the renaming of outer modules too.

>>> from restride.checkpoints.architectures import architecture_of
>>> llama = architecture_of({"model_type": "llama"})
>>> listed(["model.layers.1.mlp.down_proj"], ["model.layers.0.mlp.down_proj"], llama)
['model.layers.1.mlp.down_proj', 're:(.*\\.)?layers\\.1\\.mlp\\.down_proj$']
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator

from restride.checkpoints.architectures import Architecture, pattern_of, without_prefix

Name = tuple[str, ...]


def ignore_list(skipped: Collection[str], quantized: Collection[str], architecture: Architecture) -> list[str]:
    """List what a loader must not take for quantised: the skipped matrices, and Linears that no file holds.

    A tied head is in no file. Nor is the head of a class other than the one that was saved.
    """
    linears = [module for module in skipped if architecture.role_of(module) not in ("embedding", "stacked")]
    has_unknown = any(architecture.role_of(module) is None for module in skipped)
    # An unknown matrix may be a known Linear under another name, so then every Linear that was not found is listed.
    absent_roles = ("head", "router", "encoder", "other", *["linear"] * has_unknown)
    in_use = {name for module in quantized for name in architecture.names_of(architecture.pattern_of(module))}
    absent = [
        pattern
        for pattern, role in architecture.roles.items()
        if role in absent_roles and in_use.isdisjoint(architecture.names_of(pattern))
    ]
    entries = ["lm_head", *listed(linears, quantized, architecture, absent)]
    stacked = [module for module in skipped if architecture.role_of(module) == "stacked"]
    if layers := dict.fromkeys(part for module in stacked for part in module.split(".") if part.isdecimal()):
        # vLLM looks up the experts of a layer by the names that expert 0 would have if each were a Linear.
        entries.append(rf"re:.*\.({'|'.join(layers)})\.(.*\.)?experts(\..*)?$")
    return list(dict.fromkeys(entries))


def listed(
    modules: Collection[str], others: Collection[str], architecture: Architecture, patterns: Iterable[str] = ()
) -> list[str]:
    """Write a list that matches `modules` and every instance of `patterns`, and that matches none of `others`."""
    taken = {end for name in _spellings(others, architecture) for each in _forms(name) for end in _ends(each)}
    expressions = set[str]()
    for name in _spellings([*modules, *patterns], architecture):
        if end := next((end for each in _forms(name) for end in _ends(each) if end not in taken), None):
            expressions.add(rf"re:(.*\.)?{_expression(end)}$")
        else:  # another module's name ends in the whole of this one
            prefixes = [rf"{re.escape(prefix)}\." for prefix in architecture.prefixes]
            expressions.add(f"re:({'|'.join(prefixes)})?{_expression(tuple(name.split('.')))}$")
    return [*modules, *sorted(expressions)]


def _spellings(modules: Iterable[str], architecture: Architecture) -> set[str]:
    """Collect the names that the modules have in a checkpoint, in transformers, and once vLLM has fused them."""
    names = {
        name for module in modules for name in architecture.names_of(without_prefix(module, architecture.prefixes))
    }
    return names | {fused for name in names if (fused := architecture.fused_name(name))}


def _forms(name: str) -> tuple[str, str]:
    """A pattern comes first, because one expression then covers every layer."""
    return pattern_of(name, ()), name


def _ends(name: str) -> Iterator[Name]:
    """Yield the ends of a name, shortest first. Each has two parts or more where it can, and starts with no index."""
    parts = tuple(name.split("."))
    starts = [start for start in range(len(parts) - 1) if not (parts[start] == "*" or parts[start].isdecimal())]
    yield from (parts[start:] for start in reversed(starts or [0]))


def _expression(name: Name) -> str:
    return r"\.".join(r"\d+" if part == "*" else re.escape(part) for part in name)
