"""benchdnn's options, as data: each one's default, and how to read one item of its comma list."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from restride.drivers.benchdnn import templates
from restride.drivers.benchdnn.patterns import compiled
from restride.drivers.onednn import ALGORITHMS, ARGUMENTS, NUMBER, Quantity
from restride.dtypes import DType, as_dtype
from restride.errors import LayoutError
from restride.notation.text import parse_shape
from restride.reference import conversion

_POLICIES = {"common": 0, "per_dim_0": 1, "per_dim_1": 2, "per_dim_01": 3, "per_dim_2": 4, "per_dim_3": 8}
_POLICIES |= {"per_tensor": -1, "host_scalar": 0, "per_oc": 2}
_COMPUTED = ("mx", "dynamic_fp")  # policies under which the primitive finds the scales itself
_TABLES = {"s8s8_comp": "s8s8", "zp_comp": "zero_point"}
_OLD_TABLES = {"conv_s8s8": "s8s8_comp:1", "gconv_s8s8": "s8s8_comp:3"}  # up to 2.2, joined by a colon
_OLD_TABLES |= {"conv_zp_comp": "zp_comp:1", "gconv_zp_comp": "zp_comp:3"}


class Option(NamedTuple):
    default: str
    read: Callable[[str], Any] = str
    is_list: bool = True


class ThreadContext(NamedTuple):
    """The value of `--ctx-init` or `--ctx-exe`."""

    threads: int | None  # None leaves the limit as it is
    selects_cores: bool


def _one_of(choices: Collection[str]) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise LayoutError(f"It takes one of: {', '.join(choices)}.")
        return text.lower()

    return read


def _whole(text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,19}", text):
        raise LayoutError("It takes a whole number.")
    return int(text)


def _real(text: str) -> float:
    if not re.fullmatch(NUMBER, text) or math.isinf(float(text)):
        raise LayoutError(f"{text!r} is not a finite number.")
    return float(text)


def _flag(text: str) -> bool:
    return _one_of(("true", "false", "1", "0"))(text) in ("true", "1")


def _strides(text: str) -> tuple[tuple[int, ...], ...]:
    if text and text.count(":") != 1:
        raise LayoutError("It takes SRC:DST, such as 8x1: or :1x5.")
    return tuple(map(parse_shape, (text or ":").split(":")))


def _quantities(text: str) -> dict[str, Quantity]:
    """`ARG:POLICY[:VALUE][:TYPE[:G0xG1]]`, joined by `+`, or up to 2.2 by `_`.

    A value is rounded to its type. The values that are made up in its absence fit any type.
    """
    found = dict[str, Quantity]()
    for item in re.split(r"\+(?![0-9])|_(?=src|dst|wei)", text) if text else ():
        argument, policy, *rest = item.split(":") if ":" in item else (item, "")
        side = ARGUMENTS[_one_of(ARGUMENTS)(argument)]
        name = "" if policy.isdecimal() else _one_of([*_POLICIES, *_COMPUTED])(policy)
        mask = _POLICIES.get(name, -1) if name else _whole(policy)
        if policy in ("common", "host_scalar") and not rest:
            raise LayoutError(f"A common value must be given, as in {argument}:{policy}:2.")
        value = _real(rest.pop(0).removesuffix("*")) if rest and not rest[0][:1].isalpha() else None
        groups = parse_shape(rest[1]) if len(rest) > 1 else ()
        if len(rest) > 2 or 0 in groups:
            raise LayoutError("It takes ARG:POLICY[:VALUE][:TYPE[:G0xG1]], with groups of 1 or more.")
        dtype = as_dtype(rest[0]) if rest else None
        if side in found:
            raise LayoutError(f"It names {side} twice. Remove one, or put a comma between them to run each.")
        if groups and not mask:
            raise LayoutError(f"{item} has groups, but a single value. Use per_tensor, or remove the groups.")
        if name == "mx" and dtype not in (None, "e8m0"):
            raise LayoutError(f"mx scales have the type e8m0. Write that in place of {dtype}.")
        if name in _COMPUTED and value is not None:
            raise LayoutError(f"{name} scales are computed from the data. Remove the value from {item}.")
        if dtype and value is not None:
            value = _rounded(value, dtype)
        found[side] = Quantity(mask, value, groups, name if name in _COMPUTED else "")
    return found


def _rounded(value: float, dtype: DType) -> float:
    """Round a value to its declared type, and refuse one that the type would clamp, flush to 0 or truncate."""
    with np.errstate(all="ignore"):
        rounded = float(conversion.decode(conversion.encode(np.array([value]), dtype), dtype)[0].real)
    tolerance = 0 if dtype.is_integer else 1 / 3  # the widest rounding is e8m0's, to a power of two
    if not abs(rounded - value) <= tolerance * abs(value):
        raise LayoutError(f"{dtype} cannot hold {value:g}. Change the value or the type.")
    return rounded


def _output_scale(text: str) -> dict[str, Quantity]:
    """2.x's `POLICY[:VALUE]`, which multiplies as a source's scale does."""
    if text.lower().partition(":")[0] in ("", "none"):
        return {}
    return _quantities(f"src:{text}{':1' * (text == 'common')}")


def _post_ops(text: str) -> list[str]:
    """Joined by `+`, or up to 2.2 by `;` and in quotes."""
    return [item for item in re.split(r"\+(?![0-9])|;", text.strip("'\"")) if item]


def _tables(text: str) -> dict[str, int]:
    """`FLAG:MASK`, joined by `+`."""
    if all(word in _OLD_TABLES for word in text.split(":")):
        text = "+".join(_OLD_TABLES[word] for word in text.split(":"))
    items = [item.partition(":") for item in text.split("+") if item not in ("", "none")]
    tables = {_TABLES[_one_of(_TABLES)(flag)]: _whole(mask) for flag, _, mask in items}
    if len(tables) < len(items):
        raise LayoutError("It names a flag twice. Remove one, or put a comma between them to run each.")
    return tables


def _is_stochastic(text: str) -> bool:
    modes = [_one_of(("environment", "stochastic"))(item.partition(":")[2]) for item in text.split("+") if item]
    return "stochastic" in modes


def _thread_context(text: str) -> ThreadContext:
    """`THREADS[:CORE_TYPE[:THREADS_PER_CORE]]`, each a number or `auto`."""
    if not re.fullmatch(r"(auto|[1-9][0-9]{0,8})(:(auto|[0-9]+)){0,2}", text):
        raise LayoutError("It takes auto, or a number of threads from 1 up.")
    threads, *cores = text.split(":")
    return ThreadContext(None if threads == "auto" else int(threads), any(each != "auto" for each in cores))


def _milliseconds(text: str) -> float | None:
    if not text:
        return None
    if (limit := _real(text)) <= 0:
        raise LayoutError("It takes a time above 0.")
    return limit


def _names(text: str) -> list[str]:
    return [name for name in text.replace('"', "").replace("'", "").split(",") if name]


def _fpmath(text: str) -> str:
    """`MODE[:APPLY_TO_INT]`. Each mode permits less precision, and none requires it."""
    mode, _, applies_to_integers = text.partition(":")
    _flag(applies_to_integers or "false")
    return _one_of(("strict", "bf16", "f16", "tf32", "any"))(mode)


def _modifiers(text: str) -> str:
    """P and M only permit benchdnn to prepare problems faster."""
    if not set(text.upper()) <= {"P", "M"}:
        raise LayoutError("It takes P, M or both.")
    return text


def _lists_failures(text: str) -> bool:
    sections = map(_one_of(("failures", "no-failures", "no-impl", "no-impl-csv")), text.split("+"))
    return "failures" in list(sections)


def _at_least(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if (count := _whole(text)) < least:
            raise LayoutError(f"It takes a number of {least} or more.")
        return count

    return read


def _choice(*choices: str, is_list: bool = False) -> Option:
    """An option that takes one of some words. The first is its default."""
    return Option(choices[0], _one_of(choices), is_list)


_TYPE, _TAG = Option("f32", as_dtype), Option("abx")
_NAMES = Option("", _names, is_list=False)
_ATTRIBUTES = {
    "attr-scales": Option("", _quantities),
    "attr-zero-points": Option("", _quantities),
    "attr-post-ops": Option("", _post_ops),
    "attr-oscale": Option("", _output_scale),
    "def-scales": Option("0.125,0.25,0.5,1,2,4,8", lambda text: [*map(_real, text.split(","))], is_list=False),
    "attr-dropout": Option(""),
    "attr-rounding-mode": Option("", _is_stochastic),
    "attr-acc-mode": _choice("strict", "relaxed", "any", "f32", "s32", "f16", is_list=True),
    "attr-scratchpad": _choice("library", "user", is_list=True),  # no problem needs one from its caller
    "attr-fpmath": Option("strict", _fpmath),
    "attr-deterministic": Option("false", _flag),  # every problem is deterministic
    "match": Option("", compiled, is_list=False),
}
_IMPLEMENTATIONS = dict.fromkeys(("skip-impl", "impl"), _NAMES)
_IMPLEMENTATIONS |= dict.fromkeys(("ctx-init", "ctx-exe"), Option("auto", _thread_context))

# In the order of the loops, slowest first.
DRIVERS: Mapping[str, Mapping[str, Option]] = {
    "zeropad": {"dt": _TYPE, "tag": _TAG, **_IMPLEMENTATIONS},
    "reorder": {
        "sdt": _TYPE,
        "ddt": _TYPE,
        "stag": _TAG,
        "dtag": _TAG,
        "strides": Option("", _strides),
        "oflag": Option("", _tables),
        "alg": Option("reference", _one_of(("reference", "bootstrap"))),  # how 2.2 checks a result
        "cross-engine": Option("none", _one_of(("none", "cpu2gpu", "gpu2cpu"))),
        **_ATTRIBUTES,
        "runtime-dim-mask": Option("0", _whole),
        **_IMPLEMENTATIONS,
    },
    "softmax": {
        "dir": Option("FWD_D", _one_of(("fwd_d", "fwd_i", "bwd_d"))),
        "sdt": _TYPE,
        "ddt": _TYPE,
        "stag": _TAG,
        "dtag": Option("any"),
        "dt": Option("", lambda text: text and as_dtype(text)),  # these two are 2.x's, for both sides
        "tag": Option(""),
        "alg": Option("SOFTMAX", _one_of(ALGORITHMS)),
        "axis": Option("1", _whole),
        "mb": Option("0", _whole),
        **_ATTRIBUTES,
        "inplace": Option("false", _flag),
        **_IMPLEMENTATIONS,
    },
}

# These outlast --reset.
GLOBALS = {
    "mode": Option("C", _one_of(("c", "p", "l", "f", "r", "pc", "cp")), is_list=False),
    "engine": Option("cpu", is_list=False),
    "max-ms-per-prb": Option("", _milliseconds, is_list=False),
    "fix-times-per-prb": Option("0", _at_least(0), is_list=False),
    "perf-template": Option("def", templates.checked, is_list=False),
    "start": Option("0", _at_least(0), is_list=False),
    "repeats-per-prb": Option("1", _at_least(1), is_list=False),
    "verbose": Option("0", _at_least(0), is_list=False),
    "canonical": Option("false", _flag, is_list=False),
    "summary": Option("no-failures", _lists_failures, is_list=False),
    "mem-check": Option("true", _flag, is_list=False),
    "global-impl": _NAMES,
    "global-skip-impl": _NAMES,
    # A problem is skipped if these ask for what only oneDNN has.
    "cold-cache": Option("none", is_list=False),
    "cpu-isa-hints": _choice("none", "no_hints", "prefer_ymm"),
    "num-streams": Option("1", _at_least(1), is_list=False),
    "memory-kind": _choice("usm", "buffer", "usm_device", "usm_shared"),
    "stream-kind": _choice("def", "in_order", "out_of_order"),
    "execution-mode": _choice("direct", "graph"),
    # Every value of these is met: each tag is supported, by one implementation that is not the reference.
    "allow-enum-tags-only": Option("true", _flag, is_list=False),
    "attr-same-pd-check": Option("false", _flag, is_list=False),
    "check-ref-impl": _choice("false", "true", "0", "1", "cpu", "gpu"),
    "fast-ref": Option("true", _flag, is_list=False),
    "mode-modifier": Option("", _modifiers, is_list=False),
}

# Setting one of a pair puts the other back to its default.
RIVALS = [("dt", "sdt"), ("dt", "ddt"), ("tag", "stag"), ("tag", "dtag")]
