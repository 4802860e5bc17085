"""From words to cases. Options set state, and each problem runs once for every combination of their lists."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from restride.drivers import onednn
from restride.drivers.benchdnn.batch import Word
from restride.drivers.benchdnn.options import DRIVERS, GLOBALS, RIVALS, Option
from restride.drivers.benchdnn.patterns import matches
from restride.drivers.runner import SkipError, Task
from restride.errors import Error, LayoutError, warn
from restride.layout import Layout
from restride.notation.faults import suggestion
from restride.notation.tags import parse_tag
from restride.notation.text import parse_shape
from restride.problem import PaddingProblem

MOST_CASES = 1_000_000

Setting = tuple[str, Any]  # as it was written, and as it was read


class Case(NamedTuple):
    driver: str
    options: Mapping[str, Any]
    shape: tuple[int, ...]
    name: str
    command: str  # that repeats it

    def task(self) -> Task:
        options, shape = self.options, self.shape
        for lacking, reason in (
            (options["engine"].partition(":")[0] != "cpu", "another engine"),
            (options.get("cross-engine", "none") != "none", "cross-engine"),
            (options.get("attr-dropout"), "dropout"),
            (options.get("attr-rounding-mode"), "stochastic rounding"),
            (options.get("attr-oscale") and "src" in options["attr-scales"], "both an output and a source scale"),
        ):
            if lacking:
                raise SkipError(reason)
        if self.driver == "zeropad":
            return Task(PaddingProblem(_layout(shape, options["tag"], options["dt"])))
        scales = options["attr-scales"] | options["attr-oscale"]
        for quantity in (*scales.values(), *options["attr-zero-points"].values()):
            if quantity.mask >> len(shape) > 0 or len(quantity.groups) > len(shape):
                warn(
                    f"A scale or zero point names more dims than the {len(shape)} of its problem, and the others are "
                    "ignored. Check its policy and its groups."
                )
        attributes = onednn.Attributes(
            scales, options["attr-zero-points"], options["attr-post-ops"], options.get("oflag", {})
        )
        if self.driver == "reorder":
            sides = zip("sd", options["strides"], strict=True)
            src, dst = (_layout(shape, options[f"{s}tag"], options[f"{s}dt"], strides) for s, strides in sides)
            return onednn.reorder_task(src, dst, attributes)
        shape = (options["mb"] or shape[0], *shape[1:])
        tags = [tag for tag in (options["tag"] or options["stag"], options["dtag"]) if tag != "any"] or ["abx"]
        src, dst = (_layout(shape, tags[k], options["dt"] or options[key]) for k, key in ((0, "sdt"), (-1, "ddt")))
        layouts = (dst, dst, src) if options["dir"] == "bwd_d" else (src, dst)
        return onednn.softmax_task(layouts, options["axis"], options["alg"], attributes, in_place=options["inplace"])


def _layout(shape: tuple[int, ...], tag: str, dtype: object, strides: tuple[int, ...] = ()) -> Layout:
    return Layout(shape, strides=strides, dtype=dtype) if strides else Layout(shape, tag, dtype=dtype)


class _Line(NamedTuple):
    """A problem, with the lists that were current when it was read."""

    driver: str
    lists: Mapping[str, list[Setting]]
    word: Word
    shape: tuple[int, ...]
    name: str


class Script:
    """All of it is read and checked before anything runs."""

    def __init__(self, words: Iterable[Word]) -> None:
        self._lines, self.total, self._unused = list[_Line](), 0, list[Word]()
        self._driver, self._lists = "", _defaults(GLOBALS)
        self._ranks = set[int]()  # for which the present lists have been checked
        for word in words:
            try:
                self._take(word)
            except Error as error:
                raise word.fault(str(error)) from None
        if not self._driver:
            raise LayoutError(f"Name a driver: {', '.join(f'--{name}' for name in DRIVERS)}.")
        if not self._lines:
            raise LayoutError("No problem was given. Add one such as 2x17x3x3, or a --batch file that holds some.")
        for word in self._unused[:1]:
            warn(f"{word.where}: no problem follows {word.text}, so it has no effect.")

    def _take(self, word: Word) -> None:
        if not self._driver and re.search(r"benchdnn(\.exe)?$", word.text):
            return
        if not word.text.startswith("-"):
            self._add(word)
        elif not re.fullmatch(r"-v[0-9]*", word.text):
            self._set(word)
            self._ranks.clear()

    def _set(self, word: Word) -> None:
        name, has_value, text = word.text.removeprefix("--").partition("=")
        known = {**GLOBALS, **DRIVERS.get(self._driver, {})}
        if word.text == "--reset" or (name in DRIVERS and not has_value):
            if name != self._driver:
                self._driver = self._driver if name == "reset" else name
                self._lists = {each: self._lists[each] for each in GLOBALS} | _DEFAULTS.get(self._driver, {})
        elif name in known and has_value:
            try:
                rivals = {each: known[each] for pair in RIVALS if name in pair for each in pair if each in known}
                self._lists = self._lists | _defaults(rivals) | {name: _settings(known[name], text)}
            except Error as error:
                raise LayoutError(f"{word.text} is not understood. {error}") from None
            self._unused.append(word)
        elif name in (*known, "batch"):
            raise LayoutError(f"--{name} takes its value after an equals sign: --{name}=VALUE.")
        elif not self._driver:
            raise LayoutError(f"{word.text} is unknown here. Start with {', '.join(f'--{each}' for each in DRIVERS)}.")
        else:
            raise LayoutError(f"--{self._driver} has no option --{name}.{suggestion(name, known)}")

    def _add(self, word: Word) -> None:
        dims, _, name = word.text.partition("n")
        if not self._driver or not re.fullmatch(r"[0-9]+(x[0-9]+)*_?", dims):
            raise LayoutError(f"{word.text!r} is not a problem such as 2x17x3x3, after a driver such as --reorder.")
        shape, lists = parse_shape(dims.removesuffix("_")), _with_default_scales(self._lists)
        self.total += math.prod(map(len, lists.values())) * lists["repeats-per-prb"][0][1]
        if self.total > MOST_CASES:
            raise LayoutError(f"The lists expand to over {MOST_CASES} problems. Shorten them, or run them in parts.")
        if len(shape) not in self._ranks:
            self._check_tags(shape, dims)
        self._lines.append(_Line(self._driver, lists, word, shape, name))
        self._unused.clear()

    def _check_tags(self, shape: tuple[int, ...], dims: str) -> None:
        lists = self._lists
        for side, key in enumerate(key for key in ("tag", "stag", "dtag") if key in lists):
            for _, tag in lists[key]:
                if tag not in ("any", "") or self._driver != "softmax":
                    parse_tag(tag, len(shape))
                for text, strides in lists.get("strides", ()):
                    if strides[side] and (tag != "abx" or len(strides[side]) != len(shape)):
                        raise LayoutError(f"--strides={text} needs a stride for each dim of {dims}, and no --{key}.")
        self._ranks.add(len(shape))

    def __iter__(self) -> Iterator[Case]:
        for driver, lists, word, shape, name in self._lines:
            keys = tuple(lists)
            for combination in itertools.product(*lists.values()):
                texts, values = zip(*combination, strict=True)
                chosen = dict(zip(keys, values, strict=True))
                command = f"{_flags(driver, keys, texts, chosen['mode'] == 'l')} {word.text}"
                if "match" not in chosen or matches(chosen["match"], command):
                    yield from [Case(driver, chosen, shape, name, command)] * chosen["repeats-per-prb"]


@functools.lru_cache(maxsize=256)
def _flags(driver: str, keys: tuple[str, ...], texts: tuple[str, ...], is_listing: bool) -> str:
    """The start of the command that repeats one case: the options that differ from their defaults."""
    known = {"mode": GLOBALS["mode"], "engine": GLOBALS["engine"], **DRIVERS[driver]}
    given, unsaid = dict(zip(keys, texts, strict=True)), ("match", "mode") if is_listing else ("match",)
    changed = [key for key, option in known.items() if given[key] != option.default and key not in unsaid]
    return " ".join([f"--{driver}", *[f"--{key}={given[key]}" for key in changed]])


def _with_default_scales(lists: Mapping[str, list[Setting]]) -> Mapping[str, list[Setting]]:
    """An output scale of 0 stands for each of `--def-scales`."""
    if not any(scales and scales["src"].value == 0 for _, scales in lists.get("attr-oscale", ())):
        return lists
    texts = list[str]()
    for text, scales in lists["attr-oscale"]:
        each = [f"{text.partition(':')[0]}:{value:g}" for value in lists["def-scales"][0][1]]
        texts += each if scales and scales["src"].value == 0 else [text]
    return {**lists, "attr-oscale": _settings(DRIVERS["reorder"]["attr-oscale"], ",".join(texts))}


def _settings(option: Option, text: str) -> list[Setting]:
    items = [item or option.default for item in (text.split(",") if option.is_list else [text])]
    return [(item, option.read(item)) for item in items]


def _defaults(options: Mapping[str, Option]) -> dict[str, list[Setting]]:
    return {name: _settings(option, "") for name, option in options.items()}


_DEFAULTS = {driver: _defaults(options) for driver, options in DRIVERS.items()}
