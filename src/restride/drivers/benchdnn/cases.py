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
from restride.errors import Error, LayoutError
from restride.layout import Layout
from restride.notation.diagnostics import suggestion
from restride.notation.tags import parse_tag
from restride.notation.text import parse_shape
from restride.problem import PaddingProblem

MOST_CASES = 1_000_000
IMPLEMENTATION = "restride"  # the name that --impl and --skip-impl are matched against

Setting = tuple[str, Any]  # as it was written, and as it was read


class Case(NamedTuple):
    driver: str
    options: Mapping[str, Any]
    shape: tuple[int, ...]
    name: str
    command: str  # that repeats it
    texts: Mapping[str, str]  # the options as they were written

    @property
    def is_timed(self) -> bool:
        return self.options["mode"] in ("p", "f", "pc", "cp")

    def _skip_reasons(self) -> dict[str, object]:
        """Map each reason for not running a problem to whether it applies to this one."""
        options = self.options
        wanted = options["global-impl"] or options["impl"] or [IMPLEMENTATION]
        unwanted = options["global-skip-impl"] + options["skip-impl"]
        quantities = [
            quantity
            for key in ("attr-scales", "attr-oscale", "attr-zero-points")
            for quantity in options.get(key, {}).values()
        ]
        return {
            "another engine": options["engine"] not in ("cpu", "cpu:0"),
            "cross-engine": options.get("cross-engine", "none") != "none",
            "SYCL or OpenCL memory": options["memory-kind"] != "usm",
            "an out-of-order stream": options["stream-kind"] == "out_of_order",
            "graph execution": options["execution-mode"] == "graph",
            "--impl does not name restride": not any(name in IMPLEMENTATION for name in wanted),
            "--skip-impl names restride": any(name in IMPLEMENTATION for name in unwanted),
            "a choice of cores": options["ctx-init"].selects_cores or options["ctx-exe"].selects_cores,
            "timing with a cold cache": self.is_timed and options["cold-cache"] != "none",
            "timing with ISA hints": self.is_timed and options["cpu-isa-hints"] == "prefer_ymm",
            "timing on several streams": self.is_timed and options["num-streams"] > 1,
            "timing with run-time dimensions": self.is_timed and options.get("runtime-dim-mask"),
            "dropout": options.get("attr-dropout"),
            "stochastic rounding": options.get("attr-rounding-mode"),
            "accumulation in s32 or f16": options.get("attr-acc-mode") in ("s32", "f16"),
            "both an output and a source scale": options.get("attr-oscale") and "src" in options["attr-scales"],
            "invalid: a scale or zero point along a dimension that is not there": any(
                quantity.mask >> len(self.shape) > 0 or len(quantity.groups) > len(self.shape)
                for quantity in quantities
            ),
            "invalid: groups along a dimension that the policy leaves out": any(
                _has_idle_groups(quantity, self.shape) for quantity in quantities
            ),
        }

    def task(self) -> Task:
        options, shape = self.options, self.shape
        for reason, applies in self._skip_reasons().items():
            if applies:
                raise SkipError(reason)
        if self.driver == "zeropad":
            return Task(PaddingProblem(_layout(shape, options["tag"], options["dt"])))
        scales = options["attr-scales"] | options["attr-oscale"]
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


def _has_idle_groups(quantity: onednn.Quantity, shape: tuple[int, ...]) -> bool:
    """Whether the groups split a dimension along which the quantity does not vary."""
    last_dims = zip(reversed(range(len(shape))), reversed(quantity.groups), strict=False)
    return any(1 < group < shape[dim] and not quantity.mask >> dim & 1 for dim, group in last_dims)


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
        if self._unused:
            word = self._unused[0]
            raise word.fault(f"No problem follows {word.text}. Move it before the problems it is for, or remove it.")

    def _take(self, word: Word) -> None:
        if not self._driver and re.search(r"benchdnn(\.exe)?$", word.text):
            return
        if not word.text.startswith("-"):
            self._add(word)
        else:
            self._set(word)
            self._ranks.clear()

    def _set(self, word: Word) -> None:
        verbosity = re.fullmatch(r"-v([0-9]*)", word.text)
        option = f"--verbose={verbosity[1]}" if verbosity else word.text
        name, has_value, text = option.removeprefix("--").partition("=")
        known = {**GLOBALS, **DRIVERS.get(self._driver, {})}
        if word.text == "--reset" or (name in DRIVERS and not has_value):
            if name != self._driver:
                self._driver = self._driver if name == "reset" else name
                self._lists = {each: self._lists[each] for each in GLOBALS} | _DEFAULTS.get(self._driver, {})
            if name != "reset":
                self._unused.append(word)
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
                flags = _flags(driver, keys, texts, is_listing=chosen["mode"] == "l", is_canonical=chosen["canonical"])
                command = f"{flags} {word.text}"
                if "match" not in chosen or matches(chosen["match"], command):
                    case = Case(driver, chosen, shape, name, command, dict(zip(keys, texts, strict=True)))
                    yield from [case] * chosen["repeats-per-prb"]


@functools.lru_cache(maxsize=256)
def _flags(driver: str, keys: tuple[str, ...], texts: tuple[str, ...], *, is_listing: bool, is_canonical: bool) -> str:
    """The start of the command that repeats one case: the options that differ from their defaults, or all of them."""
    known = {"mode": GLOBALS["mode"], "engine": GLOBALS["engine"], **DRIVERS[driver]}
    given, unsaid = dict(zip(keys, texts, strict=True)), ("match", "mode") if is_listing else ("match",)
    omitted = {key: "" if is_canonical else option.default for key, option in known.items()}
    shown = [key for key in known if given[key] != omitted[key] and key not in unsaid]
    return " ".join([f"--{driver}", *[f"--{key}={given[key]}" for key in shown]])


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
