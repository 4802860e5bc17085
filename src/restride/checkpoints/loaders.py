"""The combinations of model and presets that a loader is known to reject or to misread.

The rules for transformers come from loading tiny models in release 5.27, and those for vLLM from the source of release
0.32. A refusal lists every affected module, and offers only changes that pass the same rules.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, get_args

from restride.checkpoints.architectures import Architecture, pattern_of
from restride.checkpoints.presets import PRESETS, Preset
from restride.checkpoints.selection import (
    GROUP_SIZE,
    IGNORE,
    LOADER,
    SCHEME,
    Loader,
    Recipe,
    Selection,
    Shapes,
    check_selection,
    matrices_in,
    select,
)
from restride.errors import LayoutError, Option
from restride.support.texts import excerpt

_VLLM_GROUP_SIZES = (128, 64, 32, -1)  # for which it has kernels with integer weights


class Fault(NamedTuple):
    cause: str
    modules: list[str]

    def __str__(self) -> str:
        """State the cause, and list the modules with one line for each pattern."""
        counts = Counter(pattern_of(module, ()) for module in self.modules)
        heading = f"{self.cause}. That affects {len(self.modules)} module{'s' * (len(self.modules) != 1)}:"
        return "\n".join([heading, *[f"  {excerpt(pattern)} ({count})" for pattern, count in counts.items()]])


class WillNotLoadError(LayoutError):
    """A loader is known to reject or misread the model that would be written."""

    faults: Sequence[Fault] = ()


def check_loads(shapes: Shapes, architecture: Architecture, recipe: Recipe, selection: Selection) -> None:
    if not (faults := known_faults(shapes, architecture, recipe, selection)):
        return
    changes = _changes(shapes, architecture, recipe, faults)
    choices = [options for options, other in changes if _works(shapes, architecture, other)]
    words: list[object] = [
        f"The model would not load correctly in {excerpt(str(recipe))}.",
        *[f"\n{fault}" for fault in faults],
    ]
    words.append("\nEach of these changes works:" if choices else "\nNo change to one option avoids all of that.")
    for options in choices:
        words += ["\n ", *[word for option in options for word in (" ", option)]]
    error = WillNotLoadError(*words)
    error.faults = faults
    raise error


def _works(shapes: Shapes, architecture: Architecture, recipe: Recipe) -> bool:
    selection = select(shapes, architecture, recipe)
    try:
        check_selection(shapes, architecture, recipe, selection)
    except LayoutError:
        return False
    return not known_faults(shapes, architecture, recipe, selection)


def _changes(
    shapes: Shapes, architecture: Architecture, recipe: Recipe, faults: Sequence[Fault]
) -> Iterator[tuple[list[Option], Recipe]]:
    """Yield the options that might avoid the faults, each with the recipe that it gives."""
    if any(preset.takes_group_size for preset in recipe.presets):
        yield from (([Option(GROUP_SIZE, str(size))], replace(recipe, group_size=size)) for size in (128, 64, 32))
    affected = {each for fault in faults for module in fault.modules for each in architecture.fused_with(module)}
    present = matrices_in(shapes)
    globs = tuple(dict.fromkeys(pattern_of(module, ()) for module in present if module in affected))
    yield [Option(IGNORE, repr(excerpt(glob))) for glob in globs], replace(recipe, ignore=recipe.ignore + globs)
    if recipe.ignore:
        yield [Option(IGNORE, "left out")], replace(recipe, ignore=())
    for preset in PRESETS.values():
        alone = " alone" if recipe.rules else ""
        if recipe.group_size is None or preset.takes_group_size:
            yield [Option(SCHEME, f"{preset.name}{alone}")], replace(recipe, default=preset, rules=())
    for loader in get_args(Loader):
        if loader != "vllm" or architecture.runs_in_vllm:
            yield [Option(LOADER, loader)], replace(recipe, loader=loader)


def known_faults(shapes: Shapes, architecture: Architecture, recipe: Recipe, selection: Selection) -> list[Fault]:
    matrices, presets = matrices_in(shapes), selection.presets
    found = [_of_shapes(matrices, presets)]
    if recipe.serves("transformers"):
        found.append(_in_transformers(matrices, architecture, presets))
    if recipe.serves("vllm") and (architecture.runs_in_vllm or recipe.loader == "vllm"):
        found.append(_in_vllm(matrices, architecture, presets))
    by_cause = defaultdict[str, list[str]](list)
    for cause, module in itertools.chain(*found):
        by_cause[cause].append(module)
    return [*map(Fault._make, by_cause.items())]


def _of_shapes(matrices: Shapes, presets: Mapping[str, Preset]) -> Iterator[tuple[str, str]]:
    for module, preset in presets.items():
        (rows, cols), (height, width) = matrices[module], preset.group_shape
        if height > 1 and (rows % height or cols % width):
            yield f"{preset.name} needs sizes that are multiples of {width}", module
        elif cols % width:
            yield f"{preset.name} has groups of {width}, which do not divide {cols} columns", module


def _in_transformers(
    matrices: Shapes, architecture: Architecture, presets: Mapping[str, Preset]
) -> Iterator[tuple[str, str]]:
    for module, preset in presets.items():
        if preset.name in architecture.fails_in_transformers:
            yield f"transformers cannot run {architecture.model_type} in {preset.name}", module
    experts = [] if architecture.unstacked else [each for each in matrices if architecture.role_of(each) == "expert"]
    usual = next((presets[module] for module in experts if module in presets), None)
    for module in experts:
        if module not in presets:
            yield "transformers loses the experts that are left unquantised", module
        elif presets[module] != usual:
            yield "transformers reads all the experts in one preset", module
        elif not presets[module].experts_load:
            yield f"transformers misreads experts in {presets[module].name}", module


def _in_vllm(matrices: Shapes, architecture: Architecture, presets: Mapping[str, Preset]) -> Iterator[tuple[str, str]]:
    first_experts = dict[str, Preset | None]()  # by the module that holds a layer's experts
    for module, (rows, _) in matrices.items():
        preset = presets.get(module)
        fused = [each for each in architecture.fused_with(module) if each in matrices]
        if architecture.role_of(module) == "expert":
            if first_experts.setdefault(module.rsplit(".", 2)[0], preset) != preset:
                yield "vLLM reads all the experts of a layer in one preset, or none of them", module
        elif any(presets.get(each) != preset for each in fused):
            names = ", ".join(each.rpartition(".")[2] for each in fused)
            yield f"vLLM fuses {names}, so they need the same preset, or none", module
        if preset is None:
            continue
        if architecture.is_plain_in_vllm(module):
            yield "vLLM has no parameter for these scales", module
        if preset.takes_group_size and preset.group_shape[1] not in _VLLM_GROUP_SIZES:
            yield "vLLM has kernels for groups of 32, 64 or 128 and for whole rows", module
        if preset.has_zero_points and len(fused) > 1 and rows % 8:
            yield f"vLLM needs a multiple of 8 rows to fuse the zero points of {preset.name}", module
