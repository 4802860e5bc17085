"""Softmax under forced choices, against float64, between guard pages."""

import random

import numpy as np

import restride as rs
from restride.cpu.plan.choices import Choices
from restride.reference import memory, numbers, softmax

from support.buffers import guarded
from support.engine import origin, placed, prepared, run, schedule_of
from support.layouts import random_layout, random_shape

FLOATS = ["f32", "f32", "f32", "f64", "f16", "bf16"]
LAST_PLACE = {"f16": 2.0**-10, "bf16": 2.0**-7}


def assert_close(got, want, dtype, *, working="f32", absolute=0.0):
    """The documented bounds. `absolute` is what the log forms and sums with cancellation get on top."""
    relative = (1e-12 if working == dtype == "f64" else 1e-5) + LAST_PLACE.get(str(dtype), 0)
    floor = {"f16": 2.0**-24, "s8": 0.51, "u8": 0.51}.get(str(dtype), 1e-30)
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
    """A guarded buffer that holds these values, with noise in padding and holes; and the values as it holds them."""
    buffer, around = guarded(layout.nbytes, rng, placed(rng, target))
    memory.slots(buffer, layout)[memory.offsets(layout)] = numbers.encode(values, layout.dtype)
    return buffer, around, numbers.values(memory.read(buffer, layout), layout.dtype).astype(np.float64)


def check_random_softmax(seed, target=None):
    rng, noise = random.Random(seed), np.random.default_rng(seed)
    shape = random_shape(rng, 8000) or (rng.randrange(1, 3000),)
    axis = tuple(sorted(rng.sample(range(len(shape)), rng.choice([1, 1, 1, rng.randint(1, len(shape))]))))
    log, backward, plain = rng.random() < 0.4, rng.random() < 0.3, rng.random() < 0.3
    types = FLOATS if backward else [*FLOATS, "s8", "u8"]
    layouts = [
        random_layout(rng, shape, rng.choice(types), source=source) for source in [True] * (1 + backward) + [False]
    ]
    if plain:
        layouts = [rs.Layout(shape, dtype=layout.dtype) for layout in layouts]
    *sources, dst = layouts
    in_place = rng.random() < 0.25
    if in_place:
        sources[-1] = dst
    values = {"alpha": rng.choice([1, 1, -0.75])} | ({"beta": 0.5} if rng.random() < 0.2 else {})
    if dst.dtype.is_integer:
        values["dst_scale"] = 1 / 100
    options = {"log": log, "accumulate": "beta" in values}
    if backward:
        problem = rs.SoftmaxBackwardProblem(*sources, dst, axis, **options)
    else:
        scale = () if "dst_scale" in values else None
        problem = rs.SoftmaxProblem(*sources, dst, axis, dst_scale=scale, masked=rng.choice(["nan", "zero"]), **options)

    logits = noise.normal(rng.choice([0, 50, -50]), rng.choice([1, 10]), shape)
    if not (backward or dst.dtype.is_integer):
        logits[noise.random(shape) < rng.choice([0, 0, 0.3, 0.999])] = -np.inf
        logits[noise.random(shape) < rng.choice([0, 0, 0.002])] = rng.choice([np.inf, np.nan])
    given = [softmax.forward(logits, axis, log=log), noise.normal(0, 1, shape)] if backward else [logits]
    inputs = [filled(layout, each, rng, target) for layout, each in zip(sources, given, strict=True)]
    y, around, old = inputs[-1] if in_place else filled(dst, noise.normal(0, 1, shape), rng, target)
    before, seen = around.copy(), [each for _, _, each in inputs]
    choices = Choices(
        across=rng.choice([None, None, True, False]),
        longest_row=rng.choice([None, None, 64]),
        block=rng.choice([None, 512]),
    )
    executable = prepared(problem, choices, target)
    origins = [origin(each[0], layout) for each, layout in zip(inputs, sources, strict=True)]
    run(executable, origin(y, dst), *origins, values=values)

    unit = 1e-14 if problem.working == "f64" else 2e-6
    if backward:
        want = softmax.backward(*seen, axis, log=log)
        absolute = cancellation(*seen, axis, log, unit)
    else:
        want, absolute = softmax.forward(*seen, axis, log=log, masked=problem.masked), unit * log
    want = values["alpha"] * want / values.get("dst_scale", 1)
    if "beta" in values:
        with np.errstate(invalid="ignore"):
            want, absolute = want + values["beta"] * old, absolute + 10 * unit * np.abs(old)
    if dst.dtype.is_integer:
        want = np.nan_to_num(want).clip(*((-128, 127) if dst.dtype == "s8" else (0, 255)))
    got, after = memory.read(y, dst), around.copy()
    try:
        assert_close(numbers.values(got, dst.dtype), want, dst.dtype, working=problem.working, absolute=absolute)
        around[:] = before
        memory.write(y, dst, got)
        assert np.array_equal(after, around)
    except AssertionError as error:
        error.add_note("\n".join(map(str, [seed, problem.key, values, in_place, choices, *executable.describe()])))
        raise
    return schedule_of(executable)
