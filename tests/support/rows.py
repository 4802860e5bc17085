"""Softmax under forced choices, against float64, between guard pages."""

import random

import numpy as np

import restride as rs
from restride.cpu.plan.choices import Choices
from restride.reference import conversion, memory, softmax

from support.buffers import guarded
from support.engine import origin, placed, prepared, run, schedule_of
from support.layouts import random_layout, random_shape

FLOATS = [*2 * ["f32", "f32", "f32", "f64", "f16", "bf16"], "f8_e4m3", "f8_e5m2"]
LAST_PLACE = {"f16": 2.0**-10, "bf16": 2.0**-7, "f8_e4m3": 2.0**-3, "f8_e5m2": 2.0**-2}


def assert_close(got, want, dtype, *, working="f32", absolute=0.0):
    """The documented bounds. `absolute` is what the log forms and sums with cancellation get on top."""
    relative = (1e-12 if working == dtype == "f64" else 1e-5) + LAST_PLACE.get(str(dtype), 0)
    floor = {"f16": 2.0**-24, "f8_e4m3": 2.0**-9, "f8_e5m2": 2.0**-16, "s8": 0.51, "u8": 0.51}.get(str(dtype), 1e-30)
    with np.errstate(all="ignore"):
        got = got.astype(np.float64)
        right = (
            (np.abs(got - want) <= relative * np.abs(want) + floor + absolute)
            | (got == want)
            | (np.isnan(got) & np.isnan(want))
        )
    assert right.all(), f"at {np.argwhere(~right)[0]}: {got[~right][0]}, not {want[~right][0]}"


def cancellation(y, dy, axis, log, unit):
    """What a gradient gets on top: so many units of the terms that are added up."""
    weights = np.exp(y) if log else np.abs(y)
    return unit * (np.abs(dy) + weights * np.abs(dy * (1 if log else y)).sum(axis, keepdims=True))


def filled(layout, values, rng, target=None):
    """Return a guarded buffer of these values, with noise in its padding and gaps, and the values as stored."""
    buffer, around = guarded(layout.nbytes, rng, placed(rng, target))
    memory.slots(buffer, layout)[memory.offsets(layout)] = conversion.encode(values, layout.dtype)
    return buffer, around, conversion.decode(memory.read(buffer, layout), layout.dtype).astype(np.float64)


def usual_layouts(rng, shape, types, axis):
    """Return one layout in each type that needs no staging: any order of dimensions, and perhaps a blocked axis."""
    letters = [chr(ord("a") + dim) for dim in rng.sample(range(len(shape)), len(shape))]
    own, block = chr(ord("a") + axis[-1]), rng.choice([2, 4, 8, 16, 32])
    order = "".join(letters)
    tag = rng.choice(
        ["".join(sorted(order)), order, order.replace(own, "") + own, order.replace(own, own.upper()) + f"{block}{own}"]
    )
    return [rs.Layout(shape, tag, dtype=each) for each in types]


def random_mask(rng, noise, shape, plain):
    """Its layout and its values, of a shape that broadcasts. Some rows are wholly hidden."""
    own = tuple(rng.choice([size, size, 1]) for size in shape)[rng.choice([0, 0, rng.randint(0, len(shape))]) :]
    dtype, hides = (
        rng.choice(["bool", "bool", "bool", "f32", "bf16", "f64"]),
        noise.random(own) < rng.choice([0.3, 0.99]),
    )
    layout = rs.Layout(own, dtype=dtype) if plain else random_layout(rng, own, dtype, source=True)
    return layout, np.asarray(~hides if dtype == "bool" else np.where(hides, -np.inf, noise.normal(0, 3, own)), float)


def check_random_softmax(seed, target=None):
    rng, noise = random.Random(seed), np.random.default_rng(seed)
    shape = random_shape(rng, 8000) or (rng.randrange(1, 3000),)
    if rng.random() < 0.2:  # several batches, of rows on both sides of a vector's width
        shape = (rng.randint(1, 2), rng.randint(1, 400), rng.choice([2, 3, 7, 8, 10, 16, 21, 40, 70, 130]))
    axis = tuple(sorted(rng.sample(range(len(shape)), rng.choice([1, 1, 1, rng.randint(1, len(shape))]))))
    causal = len(shape) > 1 and rng.random() < 0.25 and rng.choice(["top_left", "bottom_right"])
    axis = (len(shape) - 1,) if causal else axis
    log, backward, plain = rng.random() < 0.4, rng.random() < 0.3, rng.random() < 0.5
    types = [rng.choice(FLOATS if backward else [*FLOATS, "s8", "u8"]) for _ in range(2 + backward)]
    layouts = [random_layout(rng, shape, dtype, source=k <= backward) for k, dtype in enumerate(types)]
    if plain:
        layouts = [
            rng.choice([usual] * 9 + [odd])
            for usual, odd in zip(usual_layouts(rng, shape, types, axis), layouts, strict=True)
        ]
    *sources, dst = layouts
    in_place = rng.random() < 0.25
    if in_place:
        sources[-1] = dst
    values = {"alpha": rng.choice([1, 1, -0.75]), "scale": rng.choice([1, 1, 0.125, 0.3, -1.7, 0])}
    values |= {"beta": 0.5} if rng.random() < 0.2 else {}
    if dst.dtype.is_integer:
        values["dst_scale"] = 1 / 100
    mask_layout, mask = random_mask(rng, noise, shape, plain) if rng.random() < 0.4 else (None, None)
    options = {"log": log, "accumulate": "beta" in values, "mask": mask_layout, "causal": causal}
    if backward:
        problem = rs.SoftmaxBackwardProblem(*sources, dst, axis, **options)
    else:
        scale = () if "dst_scale" in values else None
        problem = rs.SoftmaxProblem(*sources, dst, axis, dst_scale=scale, masked=rng.choice(["nan", "zero"]), **options)

    masks = []
    if mask_layout:
        buffer, _, mask = filled(mask_layout, mask, rng, target)
        masks, mask = [origin(buffer, mask_layout)], mask.astype(bool) if mask_layout.dtype == "bool" else mask
    logits, shown = (
        noise.normal(rng.choice([0, 50, -50]), rng.choice([1, 10]), shape),
        softmax.unmasked(shape, mask, causal),
    )
    if not (backward or dst.dtype.is_integer):
        logits[noise.random(shape) < rng.choice([0, 0, 0.3, 0.999])] = -np.inf
        logits[noise.random(shape) < rng.choice([0, 0, 0.002])] = rng.choice([np.inf, np.nan])
    given = [logits]
    if backward:
        given = [softmax.forward(np.where(shown, logits, -np.inf), axis, log=log), noise.normal(0, 1, shape)]
    # What is hidden may hold anything. In 8 bits an infinity would saturate, and a broadcast could show it.
    for each, layout in zip(given[: 1 if log else 2], sources, strict=False):
        each[~shown & (noise.random(shape) < 0.5)] = rng.choice([np.inf if layout.dtype.bits > 8 else np.nan, np.nan])
    inputs = [filled(layout, each, rng, target) for layout, each in zip(sources, given, strict=True)]
    y, around, old = inputs[-1] if in_place else filled(dst, noise.normal(0, 1, shape), rng, target)
    before, seen = around.copy(), [each for _, _, each in inputs]
    choices = Choices(
        across=rng.choice([None, None, None, True, False]),
        longest_row=rng.choice([None, None, None, 64]),
        block=rng.choice([None, 512]),
        streams=rng.choice([None, True]),
    )
    executable = prepared(problem, choices, target)
    origins = [origin(each[0], layout) for each, layout in zip(inputs, sources, strict=True)]
    run(executable, origin(y, dst), *origins, *masks, values=values)

    unit = 1e-14 if problem.working_type == "f64" else 2e-6
    with np.errstate(all="ignore"):
        if backward:
            want = np.where(shown, values["scale"] * softmax.backward(*seen, axis, log=log, keep=shown), 0)
            counted = np.where(shown, seen[0], -np.inf if log else 0), np.where(shown | log, seen[1], 0)
            absolute = abs(values["scale"]) * cancellation(*counted, axis, log, unit)
        else:
            logits = softmax.logits(*seen, problem.working_type.long_name, values["scale"], mask, causal)
            want, absolute = softmax.forward(logits, axis, log=log, masked=problem.masked), unit * log
        want = values["alpha"] * want / values.get("dst_scale", 1)
        if "beta" in values:
            want, absolute = want + values["beta"] * old, absolute + 10 * unit * np.abs(old)
    if dst.dtype.is_integer:
        want = np.nan_to_num(want).clip(*((-128, 127) if dst.dtype == "s8" else (0, 255)))
    elif dst.dtype.bits == 8 or dst.dtype == "f16":  # which may overflow
        held = conversion.decode(conversion.encode(want, dst.dtype), dst.dtype).astype(np.float64)
        want = np.where(np.abs(want) > {"f8_e4m3": 448, "f8_e5m2": 57344, "f16": 65520}[dst.dtype.name], held, want)
    got, after = memory.read(y, dst), around.copy()
    try:
        assert_close(
            conversion.decode(got, dst.dtype), want, dst.dtype, working=problem.working_type, absolute=absolute
        )
        around[:] = before
        memory.write(y, dst, got)
        assert np.array_equal(after, around)
    except AssertionError as error:
        error.add_note("\n".join(map(str, [seed, problem.key, values, in_place, choices, *executable.describe()])))
        raise
    return schedule_of(executable)
