"""One call as oneDNN's verbose log tells it, in any era.

    mkldnn_verbose,exec,reorder,jit:uni,undef,in:f32_nchw out:f32_nChw8c,num:1,2x16x7x7,0.5
    onednn_verbose,v1,primitive,exec,cpu,reorder,jit:uni,undef,src:f32::blocked:ab::f0 dst:s8::blocked:ba::f0,,,4x6,0.01

The prefix, the version, the timestamp, the component and the engine came at different times, so each is optional.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from restride.drivers import onednn
from restride.drivers.runner import SkipError, Task
from restride.layout import Layout
from restride.notation.descriptors import Descriptor, parse_onednn
from restride.notation.text import parse_shape
from restride.support.texts import escaped

PREFIX = re.compile(r"(?:onednn|dnnl|mkldnn)_verbose,")
_HEAD = re.compile(r"(?:v\d+,)?(?:[0-9.]+,)?(?:(primitive|graph|ukernel|common),)?([a-z_]+)([:,])(?:[cg]pu[^,]*,)?")
_NO_RUN = ("info", "create", "error", "warn", "warning", "compile", "debuginfo")
_KINDS = {"reorder": "reorder", "softmax": "softmax", "softmax_v2": "softmax", "logsoftmax": "softmax"}
_EXTRAS = re.compile(r"f\w+(:s8m(?P<s8s8>[0-9]{1,9}))?(:zpm(?P<zero_point>[0-9]{1,9}))?(:sa(?P<adjust>0?\.[0-9]+))?")
_MASKLESS = ("f1", "f3")  # s8s8 compensation, as it was logged up to 2.3
_RULES = {"dynamic_mx": "mx", "dynamic_fp": "dynamic_fp"}
_HARMLESS = ("scratchpad", "scratchpad-mode", "fpmath", "acc-mode", "deterministic")


class Call(NamedTuple):
    primitive: str
    direction: str
    descriptors: str
    attributes: str
    auxiliary: str
    dims: str

    @property
    def kind(self) -> str:
        return _KINDS[self.primitive]

    def __str__(self) -> str:
        sides = [f"{each.dtype}:{each.tag}{f':{each.strides}' * bool(each.strides)}" for each in self._operands()]
        if self.kind == "reorder":
            extras = "".join(each.extras for each in self._operands())
            assumed = " (mask assumed)" * (extras in _MASKLESS)
            return " ".join(filter(None, [self.dims, " > ".join(sides), extras + assumed, self.attributes]))
        words = [self.dims, " > ".join(dict.fromkeys(sides)), self.direction, self.auxiliary, self.attributes]
        return " ".join(filter(None, [*words, "(axis 1 assumed)" * ("axis:" not in self.auxiliary)]))

    def _operands(self) -> list[Descriptor]:
        """In the order of our problem's. None at all if some are not understood."""
        found = dict[str, Descriptor]()
        for word in self.descriptors.split():
            oldest = re.fullmatch(r"f(data|diff):(\w+)", word)
            descriptor = Descriptor(oldest[1], "f32", "blocked", oldest[2]) if oldest else parse_onednn(word)
            if descriptor is None:
                return []
            found[descriptor.argument] = descriptor
        choices = [("dst", "diff_dst", "diff_src"), ("dst", "diff_dst", "src"), ("data", "diff", "diff")]
        for names in choices if self.direction else [("src", "dst"), ("data", "data")]:
            if all(name in found for name in names):
                return [found[name] for name in names]
        return []

    @property
    def is_understood(self) -> bool:
        return bool(self._operands() and re.fullmatch(r"[0-9*]+(x[0-9*]+)*|(mb|i[cdhw]|[0-9])+", self.dims))

    def task(self) -> Task:
        *inputs, output = self._operands()
        if any(each.extras for each in inputs) or (output.extras and self.kind != "reorder"):
            raise SkipError("a compensation buffer that is read")
        if "*" in self.dims:
            raise SkipError("its dims were known only at run time")
        shape = parse_shape("x".join(re.findall("[0-9]+", self.dims)))
        sides, attributes = (*inputs, output._replace(extras="")), _attributes(self.attributes)
        layouts = [Layout(shape, each.format(shape), dtype=each.dtype) for each in sides]
        if self.kind == "reorder":
            return onednn.reorder_task(layouts[0], layouts[1], _compensated(attributes, output.extras, len(shape)))
        said = dict(word.partition(":")[::2] for word in self.auxiliary.split())
        algorithm, axis = said.get("alg", self.primitive.removesuffix("_v2")), said.get("axis", "1")
        if algorithm not in onednn.ALGORITHMS or not axis.isdecimal():
            raise SkipError(f"the algorithm {self.auxiliary}")
        return onednn.softmax_task(layouts, int(axis), algorithm, attributes)


def parse(text: str) -> tuple[Call | None, float] | None:
    """What follows the prefix, as a call of a kind that we replay, if it is one, and the milliseconds of any run.

    None for a line that tells of no run. Raises `ValueError` for one that is not understood.
    """
    head = _HEAD.match(text)
    if head and (head[2] in _NO_RUN or head[3] == ":" or head[1] not in (None, "primitive")):
        return None
    primitive, _, direction, descriptors, *middle, dims, time = text[head.end() if head else 0 :].split(",")
    milliseconds = float(re.sub(r"\x1b\[[0-9;]*m", "", time))
    if not (head and head[2] == "exec" and middle and 0 <= milliseconds < float("inf")) or "_verbose," in text:
        raise ValueError(text)
    if primitive not in _KINDS:
        return None, milliseconds
    attributes, auxiliary = middle if len(middle) > 1 else ("", "")
    kept = [word for word in _words(attributes) if _name(word) not in _HARMLESS]
    direction = "backward" if direction.startswith("backward") else ""
    fields = descriptors, " ".join(kept), auxiliary, dims
    return Call(primitive, direction, *[escaped(" ".join(field.split())) for field in fields]), milliseconds


def _words(attributes: str) -> list[str]:
    """Up to 2.2 each attribute ends with a semicolon, and its items are in quotes.

    >>> _words("oscale:2;zero_points:'src:0:3_dst:0:*';post_ops:'sum:0.5;eltwise_relu;';")
    ['oscale:2', 'zero_points:src:0:3+dst:0:*', 'post_ops:sum:0.5+eltwise_relu']
    """
    words = re.findall(r"(?:'[^']*'?|[^\s;'])+", attributes)
    return [
        re.sub(r"[;\s]+|_(?=src|wei|dst)", "+", word.replace("'", "").rstrip("; ")) if "'" in word else word
        for word in words
    ]


def _name(attribute: str) -> str:
    return attribute.partition(":")[0].removeprefix("attr-").replace("_", "-")


def _compensated(attributes: onednn.Attributes, extras: str, rank: int) -> onednn.Attributes:
    """With the destination's tables. `sa` is a factor for the weights, which a made-up scale may as well include."""
    if not extras:
        return attributes
    if extras in _MASKLESS:  # a matrix's columns, or a convolution's outputs, with groups if the rank allows
        extras += f":s8m{2 if rank == 2 else 3 if rank > 4 else 1}"
    found = _EXTRAS.fullmatch(extras)
    tables = {name: int(found[name]) for name in ("s8s8", "zero_point") if found and found[name]}
    if not (found and tables):
        raise SkipError(f"the extra buffer {extras}")
    adjusted = {"src": onednn.Quantity(0, float(found["adjust"]))} if found["adjust"] else {}
    return attributes._replace(scales={**adjusted, **attributes.scales}, tables=tables)


def _attributes(text: str) -> onednn.Attributes:
    """The value of a single scale or zero point is logged up to 2.7, or `*` if it was given at run time."""
    quantities: dict[str, dict[str, onednn.Quantity]] = {"scales": {}, "zero-points": {}}
    post_ops: list[str] = []
    for word in text.split():
        name, items = _name(word), re.split(r"\+(?![0-9])", word.partition(":")[2])
        if name == "post-ops":
            post_ops += filter(None, items)
            continue
        for item in items:
            argument, mask, *rest = [*f"{'src:' * (name == 'oscale')}{item}".split(":"), "", ""]
            into, side = quantities.get("scales" if name == "oscale" else name), onednn.ARGUMENTS.get(argument)
            if into is None or side is None or side in into or not re.fullmatch("[0-9]{1,9}", mask):
                raise SkipError("dropout" if name == "dropout" else f"the attribute {word}")
            value = float(rest[0]) if mask == "0" and re.fullmatch(onednn.NUMBER, rest[0]) else None
            groups = next((parse_shape(each) for each in rest if re.fullmatch("[0-9]+x[0-9]+", each)), ())
            into[side] = onednn.Quantity(int(mask), value, groups, next(filter(None, map(_RULES.get, rest)), ""))
    return onednn.Attributes(quantities["scales"], quantities["zero-points"], post_ops)
