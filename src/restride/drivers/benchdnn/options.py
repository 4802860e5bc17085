"""benchdnn's options, as data: each one's default, and how to read one item of its comma list."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from restride.drivers.benchdnn.patterns import compiled
from restride.drivers.onednn import ALGORITHMS, ARGUMENTS, NUMBER, Quantity
from restride.dtypes import as_dtype
from restride.errors import LayoutError, warn
from restride.notation.text import parse_shape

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

    The type is only checked: our values fit any.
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
        if (rest and as_dtype(rest[0]) and len(rest) > 2) or 0 in groups:
            raise LayoutError("It takes ARG:POLICY[:VALUE][:TYPE[:G0xG1]], with groups of 1 or more.")
        if side in found:
            warn(f"{text} names {side} twice, and only the last counts. To run each, put a comma between them.")
        if groups and not mask:
            warn(f"The groups in {item} have no effect on a single value. Use per_tensor for a value a group.")
        found[side] = Quantity(
            mask, value if mask == 0 or value == 0 else None, groups, name if name in _COMPUTED else ""
        )
    return found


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
    return {_TABLES[_one_of(_TABLES)(flag)]: _whole(mask) for flag, _, mask in items}


def _is_stochastic(text: str) -> bool:
    modes = [_one_of(("environment", "stochastic"))(item.partition(":")[2]) for item in text.split("+") if item]
    return "stochastic" in modes


def _threads(text: str) -> str:
    if text not in ("", "auto"):
        warn("--ctx-init and --ctx-exe have no effect. To limit the threads, set RESTRIDE_NUM_THREADS.")
    return text


def _repeats(text: str) -> int:
    if (count := _whole(text)) < 0:
        warn(f"--fix-times-per-prb={text} has no effect. Give a count of 1 or more.")
    return count


def _at_least(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if (count := _whole(text)) < least:
            raise LayoutError(f"It takes a number of {least} or more.")
        return count

    return read


def _template(text: str) -> str:
    if text == "csv":
        warn("--perf-template=csv gives the default columns here. For others, list them, as in %prb%,%-time%.")
    return PERF_TEMPLATE if text in ("def", "csv") else text


_TYPE, _TAG = Option("f32", as_dtype), Option("abx")
_UNUSED = Option("", is_list=False)  # it chooses among implementations or engines that we do not have
_ATTRIBUTES = {
    "attr-scales": Option("", _quantities),
    "attr-zero-points": Option("", _quantities),
    "attr-post-ops": Option("", _post_ops),
    "attr-oscale": Option("", _output_scale),
    "def-scales": Option("0.125,0.25,0.5,1,2,4,8", lambda text: [*map(_real, text.split(","))], is_list=False),
    "attr-dropout": Option(""),
    "attr-rounding-mode": Option("", _is_stochastic),
    **dict.fromkeys(("attr-acc-mode", "attr-scratchpad", "attr-fpmath", "attr-deterministic"), Option("")),
    "match": Option("", compiled, is_list=False),
}
_IMPLEMENTATIONS = dict.fromkeys(("skip-impl", "impl"), _UNUSED)
_IMPLEMENTATIONS |= dict.fromkeys(("ctx-init", "ctx-exe"), Option("", _threads, is_list=False))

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

PERF_TEMPLATE = "perf,%engine%,%impl%,%name%,%prb%,%Gops%,%+ctime%,%-time%,%-Gflops%,%0time%,%0Gflops%"

# These outlast --reset.
GLOBALS = {
    "mode": Option("C", _one_of(("c", "p", "l", "f", "r", "pc", "cp")), is_list=False),
    "engine": Option("cpu", is_list=False),
    "max-ms-per-prb": Option("3000", _real, is_list=False),
    "fix-times-per-prb": Option("0", _repeats, is_list=False),
    "perf-template": Option(PERF_TEMPLATE, _template, is_list=False),
    "start": Option("0", _at_least(0), is_list=False),
    "repeats-per-prb": Option("1", _at_least(1), is_list=False),
    **dict.fromkeys(("allow-enum-tags-only", "verbose", "fast-ref", "mem-check", "global-skip-impl"), _UNUSED),
    **dict.fromkeys(("mode-modifier", "cold-cache", "canonical", "cpu-isa-hints", "memory-kind", "summary"), _UNUSED),
    **dict.fromkeys(("stream-kind", "execution-mode", "num-streams", "attr-same-pd-check", "check-ref-impl"), _UNUSED),
}

# Setting one of a pair puts the other back to its default.
RIVALS = [("dt", "sdt"), ("dt", "ddt"), ("tag", "stag"), ("tag", "dtag")]
