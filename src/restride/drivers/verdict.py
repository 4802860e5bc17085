"""The reference's word on what a kernel wrote: elements, padding and holes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride.arithmetic.transfer import transfer_of
from restride.arrays import Array
from restride.floats import FORMATS, integer_range
from restride.layout import Layout
from restride.problem import Problem, QuantizeProblem, ReorderProblem, RowProblem, SoftmaxProblem
from restride.reference import conversion, memory, quantizing, softmax

_MOST_SHOWN = 8


class Verdict(NamedTuple):
    errors: int  # slots that are wrong
    total: int
    first: tuple[str, ...]  # the first few of them, in words
    rms: float = 0.0  # of a softmax's errors, over its largest magnitude

    @property
    def ok(self) -> bool:
        return self.errors == 0


def judge(
    problem: Problem, values: Mapping[str, Any], inputs: Sequence[Array], old: Sequence[Array], new: Sequence[Array]
) -> Verdict:
    """`old` and `new` are the outputs' bytes before and after. All but a softmax must be right to the bit."""
    outputs, sources, _ = problem.signature
    dst, *_ = layouts = list(outputs.values())
    given = list(map(memory.read, inputs, sources.values()))
    got, before, rms = memory.read(new[0], dst), memory.read(old[0], dst), 0.0
    if isinstance(problem, ReorderProblem):
        wanted = _reordered(problem, values, given[0], before, got)
    elif isinstance(problem, QuantizeProblem):
        x = conversion.decode(given[0], problem.src.dtype)
        wanted = [*map(quantizing.quantize(x, problem.scheme, problem.group_shape, **values).__getitem__, outputs)]
    elif isinstance(problem, RowProblem):
        found = conversion.decode(got, dst.dtype).astype(np.float64)
        exact, allowed = _softmax(problem, values, [*given, before])
        close = (np.abs(found - exact) <= allowed) | (found == exact) | (np.isnan(found) & np.isnan(exact))
        wanted = [np.where(close, got, conversion.encode(exact, dst.dtype))]
        if found.size:
            rms = float(np.sqrt(np.mean((found - exact) ** 2)) / max(abs(found).max(), abs(exact).max(), 1e-300))
    else:
        wanted = [before]
    errors, first = 0, list[str]()
    for (name, layout), bits, was, now in zip(outputs.items(), wanted, old, new, strict=True):
        fill = problem.fill_of(name) if isinstance(problem, QuantizeProblem) else 0
        memory.write(want := was.copy(), layout, bits, fill)
        new_slots, want_slots = memory.slots(now, layout), memory.slots(want, layout)
        wrong, prefix = np.flatnonzero(new_slots != want_slots), f"{name}, " * (len(outputs) > 1)
        errors += len(wrong)
        first += [prefix + _told(layout, int(slot), new_slots, want_slots) for slot in wrong[:_MOST_SHOWN]]
    return Verdict(errors, sum(each.size + each.padding_size for each in layouts), tuple(first[:_MOST_SHOWN]), rms)


def _reordered(problem: ReorderProblem, values: Mapping[str, Any], src: Array, old: Array, got: Array) -> list[Array]:
    """The bits of the destination, in which any NaN will do for another, and of its tables."""
    dst = problem.dst
    terms: dict[str, Any] = {
        name: conversion.expand_groups(v, dst.shape, problem.group_shape) for name, v in values.items()
    }
    options: dict[str, Any] = {"old": old, "saturate": problem.saturate, "rounding": problem.rounding}
    bits = conversion.convert(src, problem.src.dtype, dst.dtype, **options, **terms)
    if transfer_of(problem).conversion:
        bits = np.where(conversion.same_values(got, bits, dst.dtype), got, bits)
    sums = [quantizing.compensation(bits.view(np.int8), each.shape, name) for name, each in problem.tables.items()]
    return [bits, *[each.view(np.uint32) for each in sums]]


def _softmax(problem: RowProblem, values: Mapping[str, Any], bits: Sequence[Array]) -> tuple[Array, Array]:
    """The result in f64, and the error that the manual allows in each element."""
    types = [layout.dtype for layout in problem.operands.values()]
    *given, old = (conversion.decode(each, dtype).astype(np.float64) for each, dtype in zip(bits, types, strict=True))
    relative, absolute = (1e-12, 1e-14) if problem.working == "f64" else (1e-5, 2e-6)
    mask = None if problem.mask is None else given.pop().astype(bool if problem.mask.dtype == "bool" else np.float64)
    if isinstance(problem, SoftmaxProblem):
        logits = softmax.logits(given[0], problem.working.long_name, 1, mask, problem.causal)
        exact = softmax.forward(logits, problem.axis, log=problem.log, masked=problem.masked)
        allowed = relative * np.abs(exact) + absolute * problem.log + 1e-30
    else:  # its terms cancel, so the error goes with their sizes
        y, dy = given
        exact = softmax.backward(
            y, dy, problem.axis, log=problem.log, keep=softmax.unmasked(y.shape, mask, problem.causal)
        )
        sizes = np.abs(dy * (1 if problem.log else y))
        allowed = relative * (sizes + np.abs(np.exp(y) if problem.log else y) * sizes.sum(problem.axis, keepdims=True))
    factor, blended = values.get("alpha", 1) / values.get("dst_scale", 1), 0 * allowed
    if "beta" in values:
        blended = values["beta"] * old
    exact, allowed = factor * exact + blended, abs(factor) * allowed + relative * np.abs(blended)
    if types[-1].is_integer:
        least, greatest = integer_range(types[-1])
        return exact.clip(least, greatest), allowed + 0.5
    format = FORMATS[types[-1].name]
    return exact, allowed + np.abs(exact) * 2.0**-format.mantissa_bits + float(format.value(1))


def _told(layout: Layout, slot: int, got: Array, want: Array) -> str:
    index = layout.index_at(slot)
    if index is None:
        place = f"slot {slot}, a hole"
    else:
        place = f"index {index}{', in the padding' * any(map(int.__ge__, index, layout.shape))}"
    a, b = (conversion.decode(each[slot : slot + 1], layout.dtype)[0] for each in (got, want))
    return f"{place}: got {a!s}, want {b!s}"
