"""The parser of oneDNN's verbose log, for every version from MKL-DNN 0.x on.

    mkldnn_verbose,exec,reorder,jit:uni,undef,in:f32_nchw out:f32_nChw8c,num:1,2x16x7x7,0.5
    onednn_verbose,v1,primitive,exec,cpu,reorder,jit:uni,undef,src:f32::blocked:ab::f0 dst:s8::blocked:ba::f0,,,4x6,0.01

The prefix, the version, the timestamp, the component and the engine were added in different versions, so each of
these fields is optional.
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
_HEADER = re.compile(
    r"(?:v\d+,)?(?:[0-9.]+,)?"  # the version and the timestamp
    r"(?:(?P<component>primitive|graph|ukernel|common),)?"
    r"(?P<event>[a-z_]+)(?P<separator>[:,])"
    r"(?:[cg]pu[^,]*,)?"  # the engine
)
_NON_EXECUTION_EVENTS = ("info", "create", "error", "warn", "warning", "compile", "debuginfo")
_PRIMITIVE_KINDS = {"reorder": "reorder", "softmax": "softmax", "softmax_v2": "softmax", "logsoftmax": "softmax"}
_EXTRAS = re.compile(r"f\w+(:s8m(?P<s8s8>[0-9]{1,9}))?(:zpm(?P<zero_point>[0-9]{1,9}))?(:sa(?P<adjust>0?\.[0-9]+))?")
_MASKLESS_EXTRAS = ("f1", "f3")  # s8s8 compensation, as it was logged up to oneDNN 2.3
_DYNAMIC_MODES = {"dynamic_mx": "mx", "dynamic_fp": "dynamic_fp"}
_IGNORED_ATTRIBUTES = ("scratchpad", "scratchpad-mode", "fpmath", "acc-mode", "deterministic")

# The argument names that different versions log, in the order of the restride problem's operands.
_FORWARD_ARGUMENTS = [("src", "dst"), ("data", "data")]
_BACKWARD_ARGUMENTS = [("dst", "diff_dst", "diff_src"), ("dst", "diff_dst", "src"), ("data", "diff", "diff")]


class OneDnnCall(NamedTuple):
    """A logged reorder or softmax. The fields hold the log's text, so equal problems compare equal."""

    primitive: str
    direction: str  # "backward", or empty for the forward pass
    descriptors: str
    attributes: str
    auxiliary: str
    dims: str

    @property
    def kind(self) -> str:
        return _PRIMITIVE_KINDS[self.primitive]

    def __str__(self) -> str:
        operands = self._operands()
        formats = [_format_text(operand) for operand in operands]
        if self.kind == "reorder":
            extras = "".join(operand.extras for operand in operands)
            if extras in _MASKLESS_EXTRAS:
                extras += " (mask assumed)"
            words = [self.dims, " > ".join(formats), extras, self.attributes]
        else:
            words = [self.dims, " > ".join(dict.fromkeys(formats)), self.direction, self.auxiliary, self.attributes]
            if "axis:" not in self.auxiliary:
                words.append("(axis 1 assumed)")
        return " ".join(filter(None, words))

    def _operands(self) -> list[Descriptor]:
        """Return the memory descriptors in the problem's operand order, or an empty list if any is not understood."""
        by_argument: dict[str, Descriptor] = {}
        for word in self.descriptors.split():
            descriptor = _parse_descriptor(word)
            if descriptor is None:
                return []
            by_argument[descriptor.argument] = descriptor
        for names in _BACKWARD_ARGUMENTS if self.direction else _FORWARD_ARGUMENTS:
            if all(name in by_argument for name in names):
                return [by_argument[name] for name in names]
        return []

    @property
    def is_understood(self) -> bool:
        return bool(self._operands() and re.fullmatch(r"[0-9*]+(x[0-9*]+)*|(mb|i[cdhw]|[0-9])+", self.dims))

    def task(self) -> Task:
        """Translate the call to a task. Raise `SkipError` if restride cannot run it."""
        *inputs, output = self._operands()
        if any(operand.extras for operand in inputs) or (output.extras and self.kind != "reorder"):
            raise SkipError("a compensation buffer that is read")
        if "*" in self.dims:
            raise SkipError("its dims were known only at run time")
        shape = parse_shape("x".join(re.findall("[0-9]+", self.dims)))
        attributes = _parse_attributes(self.attributes)
        operands = (*inputs, output._replace(extras=""))
        layouts = [Layout(shape, operand.format(shape), dtype=operand.dtype) for operand in operands]
        if self.kind == "reorder":
            attributes = _with_compensation(attributes, output.extras, len(shape))
            return onednn.reorder_task(layouts[0], layouts[1], attributes)
        settings = {key: value for key, _, value in (word.partition(":") for word in self.auxiliary.split())}
        algorithm = settings.get("alg", self.primitive.removesuffix("_v2"))
        axis = settings.get("axis", "1")
        if algorithm not in onednn.ALGORITHMS or not axis.isdecimal():
            raise SkipError(f"the algorithm {self.auxiliary}")
        return onednn.softmax_task(layouts, int(axis), algorithm, attributes)


def parse(text: str) -> tuple[OneDnnCall | None, float] | None:
    """Parse the part of a log line that follows `PREFIX`, and return the call and its time in milliseconds.

    The call is None for a primitive that is neither a reorder nor a softmax. The whole result is None if the line does
    not record the execution of a primitive. Raise `ValueError` if the line is not understood.
    """
    header = _HEADER.match(text)
    if header is None:
        raise ValueError(text)
    is_primitive = header["component"] in (None, "primitive")
    if header["event"] in _NON_EXECUTION_EVENTS or header["separator"] == ":" or not is_primitive:
        return None
    primitive, _, propagation, descriptors, *middle, dims, time = text[header.end() :].split(",")
    milliseconds = float(re.sub(r"\x1b\[[0-9;]*m", "", time))  # without any terminal colour codes
    holds_another_line = "_verbose," in text
    if header["event"] != "exec" or not middle or not 0 <= milliseconds < float("inf") or holds_another_line:
        raise ValueError(text)
    if primitive not in _PRIMITIVE_KINDS:
        return None, milliseconds
    attributes, auxiliary = middle if len(middle) > 1 else ("", "")
    relevant = [word for word in _split_attributes(attributes) if _attribute_name(word) not in _IGNORED_ATTRIBUTES]
    direction = "backward" if propagation.startswith("backward") else ""
    fields = [escaped(" ".join(field.split())) for field in (descriptors, " ".join(relevant), auxiliary, dims)]
    return OneDnnCall(primitive, direction, *fields), milliseconds


def _parse_descriptor(word: str) -> Descriptor | None:
    """Parse a memory descriptor. The oldest logs give only the argument and the format, as in `fdata:nchw`."""
    if oldest := re.fullmatch(r"f(data|diff):(\w+)", word):
        return Descriptor(oldest[1], "f32", "blocked", oldest[2])
    return parse_onednn(word)


def _format_text(descriptor: Descriptor) -> str:
    text = f"{descriptor.dtype}:{descriptor.tag}"
    return f"{text}:{descriptor.strides}" if descriptor.strides else text


def _split_attributes(attributes: str) -> list[str]:
    """Split the attributes field into one word for each attribute, with the attribute's items joined by `+`.

    Up to oneDNN 2.2, each attribute ends with a semicolon and its items are in quotes.

    >>> _split_attributes("oscale:2;zero_points:'src:0:3_dst:0:*';post_ops:'sum:0.5;eltwise_relu;';")
    ['oscale:2', 'zero_points:src:0:3+dst:0:*', 'post_ops:sum:0.5+eltwise_relu']
    """
    words = re.findall(r"(?:'[^']*'?|[^\s;'])+", attributes)
    return [
        re.sub(r"[;\s]+|_(?=src|wei|dst)", "+", word.replace("'", "").rstrip("; ")) if "'" in word else word
        for word in words
    ]


def _attribute_name(attribute: str) -> str:
    return attribute.partition(":")[0].removeprefix("attr-").replace("_", "-")


def _with_compensation(attributes: onednn.PrimitiveAttributes, extras: str, rank: int) -> onednn.PrimitiveAttributes:
    """Add the compensation tables that the destination's extra flags ask for.

    The `sa` (scale adjust) flag is a factor for the weights. It becomes the source scale, unless there already is one:
    that scale's values are made up, so they can stand for the product.
    """
    if not extras:
        return attributes
    if extras in _MASKLESS_EXTRAS:
        extras += f":s8m{_assumed_compensation_mask(rank)}"
    flags = _EXTRAS.fullmatch(extras)
    masks = {name: int(flags[name]) for name in ("s8s8", "zero_point") if flags and flags[name]}
    if not (flags and masks):
        raise SkipError(f"the extra buffer {extras}")
    adjustment = {"src": onednn.QuantParam(0, float(flags["adjust"]))} if flags["adjust"] else {}
    return attributes._replace(scales={**adjustment, **attributes.scales}, compensation_masks=masks)


def _assumed_compensation_mask(rank: int) -> int:
    if rank == 2:
        return 0b10  # a matrix's columns
    if rank > 4:
        return 0b11  # a convolution's groups and output channels
    return 0b01  # a convolution's output channels


def _parse_attributes(text: str) -> onednn.PrimitiveAttributes:
    """Parse the scales, the zero points and the post-ops. Raise `SkipError` for any other attribute."""
    scales: dict[str, onednn.QuantParam] = {}
    zero_points: dict[str, onednn.QuantParam] = {}
    post_ops: list[str] = []
    for word in text.split():
        name = _attribute_name(word)
        items = re.split(r"\+(?![0-9])", word.partition(":")[2])
        if name == "post-ops":
            post_ops += filter(None, items)
            continue
        if name == "oscale":  # an output scale multiplies, as a source scale does
            items = [f"src:{item}" for item in items]
        parameters = {"scales": scales, "oscale": scales, "zero-points": zero_points}.get(name)
        for item in items:
            argument, mask, *details = f"{item}::".split(":")  # missing fields are empty
            side = onednn.OPERAND_NAMES.get(argument)
            if parameters is None or side is None or side in parameters or not re.fullmatch("[0-9]{1,9}", mask):
                raise SkipError("dropout" if name == "dropout" else f"the attribute {word}")
            parameters[side] = _parse_quant_param(mask, details)
    return onednn.PrimitiveAttributes(scales, zero_points, post_ops)


def _parse_quant_param(mask: str, details: list[str]) -> onednn.QuantParam:
    """Parse a scale or a zero point from its mask and the fields after the mask.

    Up to oneDNN 2.7, the log has the value of a single scale or zero point, or `*` if it was given at run time.
    """
    has_value = mask == "0" and re.fullmatch(onednn.NUMBER_PATTERN, details[0])
    value = float(details[0]) if has_value else None
    groups = next((parse_shape(field) for field in details if re.fullmatch("[0-9]+x[0-9]+", field)), ())
    dynamic_mode = next((_DYNAMIC_MODES[field] for field in details if field in _DYNAMIC_MODES), "")
    return onednn.QuantParam(int(mask), value, groups, dynamic_mode)
