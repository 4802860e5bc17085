"""Choosing a preset for each module of a model, from its architecture and from what the user asks for."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import translate
from typing import Literal, NamedTuple, get_args

from restride.checkpoints.architectures import Architecture, Role
from restride.checkpoints.presets import Preset, preset_named
from restride.errors import LayoutError, Option
from restride.notation.diagnostics import suggestion
from restride.support.texts import excerpt

Loader = Literal["transformers", "vllm"]
Shapes = Mapping[str, tuple[int, ...]]  # of a checkpoint's tensors, by name

SCHEME, GROUP_SIZE, IGNORE, TARGETS, LOADER = "scheme=", "group_size=", "ignore=", "targets=", "loader="

_NEVER_QUANTIZED: dict[Role | None, str] = {
    "head": "a head or a pooler",
    "router": "a router of experts",
    "embedding": "an embedding",
    "conv1d": "a Conv1D, which transformers cannot load quantised",
    "stacked": "experts that are stacked in one tensor",
    "other": "not a plain Linear",
}
_ONLY_IF_TARGETED: dict[Role | None, str] = {
    "encoder": "outside the language model",
    None: "unknown in this architecture",
}


@dataclass(frozen=True)
class Recipe:
    """What the user asks for."""

    default: Preset | None
    rules: tuple[tuple[str, Preset], ...] = ()  # each a glob and a preset. The first that matches a module wins.
    group_size: int | None = None
    ignore: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    loader: Loader | None = None

    @staticmethod
    def parse(
        schemes: str | Iterable[str],
        group_size: int | None = None,
        ignore: str | Iterable[str] = (),
        targets: str | Iterable[str] = (),
        loader: str | None = None,
    ) -> Recipe:
        """Each scheme is a preset, or `GLOB=PRESET`."""
        words = [text.rpartition("=") for text in _texts(schemes, SCHEME)]
        defaults = [preset_named(name) for _, equals, name in words if not equals]
        rules = tuple([(glob.strip(), preset_named(name)) for glob, equals, name in words if equals])
        if len(defaults) > 1 or not words:
            raise LayoutError(
                Option(SCHEME),
                f" gives {len(defaults)} presets for the whole model. Give one, and any others as 'GLOB=PRESET'.",
            )
        if len(dict(rules)) < len(rules):
            raise LayoutError(Option(SCHEME), " gives one glob twice. Give each glob one preset.")
        chosen = loader_named(loader)
        default = defaults[0] if defaults else None
        recipe = Recipe(default, rules, group_size, _texts(ignore, IGNORE), _texts(targets, TARGETS), chosen)
        if group_size is not None:
            _check_group_size(group_size, recipe.presets)
        return recipe

    @property
    def presets(self) -> list[Preset]:
        return [*filter(None, [self.default]), *[preset for _, preset in self.rules]]

    def serves(self, loader: Loader) -> bool:
        return self.loader in (None, loader)

    def __str__(self) -> str:
        rules = [f"{glob}={preset.name}" for glob, preset in self.rules]
        return ", ".join([self.default.name, *rules] if self.default else rules)


def loader_named(text: str | None) -> Loader | None:
    chosen: Loader | None = next((each for each in get_args(Loader) if each == str(text).lower()), None)
    if text is not None and chosen is None:
        raise LayoutError(Option(LOADER), f" is 'vllm' or 'transformers', not {text!r}. By default it is both.")
    return chosen


def _texts(given: str | Iterable[str], option: str) -> tuple[str, ...]:
    texts = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else (given,)
    if not all(isinstance(text, str) for text in texts):
        raise LayoutError(Option(option), f" takes a text or a list of texts, not {given!r}.")
    return tuple(map(str, texts))


def _check_group_size(size: object, presets: Sequence[Preset]) -> None:
    if type(size) is not int or not (size == -1 or (size > 0 and size % 8 == 0)):
        raise LayoutError(Option(GROUP_SIZE), f" is a multiple of 8, such as 64, or -1 for whole rows, not {size!r}.")
    if not any(preset.takes_group_size or preset.group_shape == (1, size) for preset in presets):
        raise LayoutError(
            Option(GROUP_SIZE), f" is for W4A16, W4A16_ASYM and W8A16. The groups of {presets[0].name} are fixed."
        )


class Selection(NamedTuple):
    presets: dict[str, Preset]  # by module, for those that are quantised
    left: dict[str, str]  # the other tensors, each with the reason


def matrices_in(shapes: Shapes) -> dict[str, tuple[int, ...]]:
    """Map each module whose weight is a matrix to that weight's shape."""
    names = (name for name, shape in shapes.items() if name.endswith(".weight") and len(shape) == 2)
    return {name.removesuffix(".weight"): shapes[name] for name in names}


def select(shapes: Shapes, architecture: Architecture, recipe: Recipe) -> Selection:
    modules = matrices_in(shapes)
    ignored = _ignored(recipe.ignore, shapes, architecture)
    targeted = {module for glob in recipe.targets for module in _named(glob, modules, architecture, TARGETS)}
    by_rule = dict[str, Preset]()
    for glob, preset in reversed(recipe.rules):
        by_rule |= dict.fromkeys(_named(glob, modules, architecture, SCHEME), preset)

    def reason_to_leave(module: str) -> str | None:
        role = architecture.role_of(module)
        if role in _NEVER_QUANTIZED:
            return _NEVER_QUANTIZED[role]
        if f"{module}.weight" in ignored:
            return "ignored"
        if recipe.targets and module not in targeted:
            return "not a target"
        if not recipe.targets and role in _ONLY_IF_TARGETED:
            return _ONLY_IF_TARGETED[role]
        if not recipe.targets and recipe.serves("vllm") and architecture.is_plain_in_vllm(module):
            return "a Linear that vLLM cannot load quantised"
        return None

    selection = Selection({}, {})
    for name, shape in shapes.items():
        module = name.rpartition(".")[0]
        if module in modules and name == f"{module}.weight":
            reason = reason_to_leave(module)
        elif len(shape) > 1 and architecture.role_of(module) == "stacked":
            reason = _NEVER_QUANTIZED["stacked"]
        else:
            reason = "not a Linear's weight" if len(shape) > 1 else "a vector or a number"
        if reason is None and (chosen := by_rule.get(module, recipe.default)):
            selection.presets[module] = chosen.in_groups_of(recipe.group_size)
        else:
            selection.left[name] = reason or "not named by a scheme"
    return selection


def check_selection(shapes: Shapes, architecture: Architecture, recipe: Recipe, selection: Selection) -> None:
    """Refuse a selection that quantises nothing, or in which a scheme or a target has no effect."""
    if not selection.presets:
        reasons = "; ".join(dict.fromkeys(selection.left.values()))
        helps = recipe.serves("vllm") and select(shapes, architecture, replace(recipe, loader="transformers")).presets
        raise LayoutError(
            f"The model has no Linear weight to quantise. Each of its tensors is one of these: {reasons}.",
            [" For transformers alone, add ", Option(LOADER, "transformers"), "."] if helps else "",
        )
    modules = matrices_in(shapes)
    unclaimed = set(selection.presets)
    for glob, preset in recipe.rules:
        claimed = unclaimed.intersection(_named(glob, modules, architecture, SCHEME))
        if not claimed:
            raise LayoutError(
                Option(SCHEME, repr(f"{excerpt(glob)}={preset.name}")),
                " has no effect: each module that it names is left alone, or is named by an earlier glob. Leave it "
                "out, or name the modules with ",
                Option(TARGETS),
                " too.",
            )
        unclaimed -= claimed
    if recipe.default and not unclaimed:
        raise LayoutError(
            Option(SCHEME, recipe.default.name),
            " has no effect: a glob gives a preset to each module that is quantised. Leave it out.",
        )
    for glob in recipe.targets:
        if selection.presets.keys().isdisjoint(_named(glob, modules, architecture, TARGETS)):
            raise LayoutError(
                Option(TARGETS, repr(excerpt(glob))),
                " has no effect: each module that it names is ignored, or has no preset. Leave it out.",
            )


def _matching(glob: str, names: Collection[str]) -> list[str]:
    """List the tensors that a glob names, either directly or through a module that holds them."""
    as_regex = re.compile("|".join(translate(each) for each in (glob, f"{glob}.*")))
    return [name for name in names if as_regex.match(name) or f"{name}.".startswith(f"{glob}.")]


def _named(glob: str, modules: Collection[str], architecture: Architecture, option: str) -> list[str]:
    """List the modules that a glob names and that can be quantised."""
    weights = [f"{module}.weight" for module in modules]
    found = [name.removesuffix(".weight") for name in _matching(glob, weights)]
    if not found:
        raise _no_match(glob, weights, option)
    roles = {module: architecture.role_of(module) for module in found}
    if not (usable := [module for module, role in roles.items() if role not in _NEVER_QUANTIZED]):
        raise LayoutError(
            Option(option, repr(excerpt(glob))),
            f" names only modules that are never quantised: {excerpt(found[0])} is "
            f"{_NEVER_QUANTIZED[roles[found[0]]]}. Leave it out.",
        )
    return usable


def _ignored(globs: Sequence[str], names: Collection[str], architecture: Architecture) -> set[str]:
    """A glob may name a head that is tied to the embedding, although no file holds it."""
    heads = ["lm_head", *[pattern for pattern, role in architecture.roles.items() if role == "head"]]
    ignored = set[str]()
    for glob in globs:
        if not ((found := _matching(glob, names)) or _matching(glob, heads)):
            raise _no_match(glob, names, IGNORE)
        ignored.update(found)
    return ignored


def _no_match(glob: str, names: Collection[str], option: str) -> LayoutError:
    modules = {name[: dot.start()] for name in names for dot in re.finditer(r"\.", name)}
    nearest = f" Did you mean '*.{glob}'?" if _matching(f"*.{glob}", names) else suggestion(glob, modules)
    return LayoutError(
        Option(option, repr(excerpt(glob))),
        " matches no module. It is a glob for a whole name, as in '*.down_proj', and no regular expression."
        + excerpt(nearest),
    )
