r"""The `ignore` and `targets` lists of a compressed-tensors config.

A loader matches these lists against its own names for the modules, which may differ from the checkpoint's. A Linear
that `ignore` misses is treated as quantised, and loads with no scale and no error. So a list has two kinds of entry:

- each module's name in the checkpoint, which vLLM renames as it does the weights;
- a regular expression for a suffix of each name that the module has in a loader. The suffix is the shortest that no
  module outside the list shares, so it survives the renaming of outer modules too.

>>> from restride.checkpoints.architectures import architecture_of
>>> llama = architecture_of({"model_type": "llama"})
>>> module_list(["model.layers.1.mlp.down_proj"], ["model.layers.0.mlp.down_proj"], llama)
['model.layers.1.mlp.down_proj', 're:(.*\\.)?layers\\.1\\.mlp\\.down_proj$']
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator

from restride.checkpoints.architectures import Architecture, pattern_of, without_prefix

NameParts = tuple[str, ...]


def ignore_list(skipped: Collection[str], quantized: Collection[str], architecture: Architecture) -> list[str]:
    """List the modules that a loader must not treat as quantised: the skipped matrices, and Linears in no file.

    A tied head is in no file. Nor is the head of a class other than the one that was saved.
    """
    linears = [module for module in skipped if architecture.role_of(module) not in ("embedding", "stacked")]
    has_unknown = any(architecture.role_of(module) is None for module in skipped)
    # An unknown matrix may be a known Linear under another name, so then every Linear that was not found is listed.
    absent_roles = ["head", "router", "encoder", "other"]
    if has_unknown:
        absent_roles.append("linear")
    quantized_patterns = {
        name for module in quantized for name in architecture.aliases(architecture.pattern_of(module))
    }
    absent = [
        pattern
        for pattern, role in architecture.roles.items()
        if role in absent_roles and quantized_patterns.isdisjoint(architecture.aliases(pattern))
    ]
    entries = ["lm_head", *module_list(linears, quantized, architecture, absent)]
    stacked = [module for module in skipped if architecture.role_of(module) == "stacked"]
    layers = dict.fromkeys(part for module in stacked for part in module.split(".") if part.isdecimal())
    if layers:
        # vLLM looks up the experts of a layer by the names that expert 0 would have if each were a Linear.
        entries.append(rf"re:.*\.({'|'.join(layers)})\.(.*\.)?experts(\..*)?$")
    return list(dict.fromkeys(entries))


def module_list(
    modules: Collection[str], others: Collection[str], architecture: Architecture, patterns: Iterable[str] = ()
) -> list[str]:
    """Return a list that matches `modules` and every instance of `patterns`, and that matches none of `others`."""
    ambiguous_suffixes = {suffix for name in _all_names(others, architecture) for suffix in _candidates(name)}
    expressions: set[str] = set()
    for name in _all_names([*modules, *patterns], architecture):
        suffix = next((suffix for suffix in _candidates(name) if suffix not in ambiguous_suffixes), None)
        if suffix:
            expressions.add(rf"re:(.*\.)?{_regex(suffix)}$")
        else:  # the whole name is a suffix of another module's name
            prefixes = [rf"{re.escape(prefix)}\." for prefix in architecture.prefixes]
            expressions.add(f"re:({'|'.join(prefixes)})?{_regex(tuple(name.split('.')))}$")
    return [*modules, *sorted(expressions)]


def _all_names(modules: Iterable[str], architecture: Architecture) -> set[str]:
    """Collect the names that the modules have in a checkpoint, in transformers, and once vLLM has fused them."""
    names = {name for module in modules for name in architecture.aliases(without_prefix(module, architecture.prefixes))}
    return names | {fused for name in names if (fused := architecture.fused_name(name))}


def _candidates(name: str) -> Iterator[NameParts]:
    """Yield the suffixes of a name's pattern, then of the name. A pattern is preferred because it covers all layers."""
    yield from _suffixes(pattern_of(name))
    yield from _suffixes(name)


def _suffixes(name: str) -> Iterator[NameParts]:
    """Yield a name's suffixes, shortest first. Where possible, a suffix has two or more parts and no leading index."""
    parts = tuple(name.split("."))
    starts = [start for start in range(len(parts) - 1) if not (parts[start] == "*" or parts[start].isdecimal())]
    yield from (parts[start:] for start in reversed(starts or [0]))


def _regex(name: NameParts) -> str:
    return r"\.".join(r"\d+" if part == "*" else re.escape(part) for part in name)
