"""The run-time scheduler, on random nests that suit each member of a kernel set, against plain loops."""

import math
import random

import numpy as np
import pytest

from restride.arithmetic.constants import CONSTANTS, with_fill
from restride.arrays import read
from restride.cpu import pool
from restride.cpu.abi import DONE
from restride.cpu.builtins import builtin
from restride.cpu.plan.kernels import KernelSet
from restride.cpu.plan.map.kernel_sets import members_of
from restride.cpu.plan.schedule import Call, NestStep, Schedule, Slot
from restride.cpu.program import assemble
from restride.cpu.target import host, machine_for
from restride.dtypes import DTYPES
from restride.ir.expr import F32, cast, load
from restride.ir.maps import Map
from restride.nests.loops import Box, Loop

from support.buffers import guarded
from support.marks import slow_but

FILL = 0x1234
MOST_STEPS = 60_000


def copy(name, dtype):
    return Map.copy(DTYPES[name], DTYPES[name]), (dtype, dtype), lambda x: x


# Each has a map, the types of its operands from the destination on, and the same function in NumPy.
MAPS = {
    "copy of u8": copy("u8", np.uint8),
    "copy of u16": copy("u16", np.uint16),
    "copy of u32": copy("u32", np.uint32),
    "copy of u64": copy("u64", np.uint64),
    "fill": (Map.filling(DTYPES["u16"], None), (np.uint16,), lambda: FILL),
    "widening": (Map.of(cast(load("x", DTYPES["u8"]), F32))[0], (np.float32, np.uint8), lambda x: x),
    "product": (Map.of(load("x", F32) * load("y", F32))[0], (np.float32,) * 3, np.multiply),
}


def nest_for(member, rng):
    """Return loops, as sizes and strides, that move each operand as a member wants. They are split and shuffled."""
    is_pixels = member.tile.cols > 1 and any(None not in steps and min(steps) > 0 for steps in member.steps[:2])
    sides = []
    for tile, goal in ((member.tile.rows, member.row_goal), (member.tile.cols, member.col_goal)):
        is_channels = is_pixels and tile <= 4
        sides.append(
            tile if is_channels else rng.choice([tile, tile + 1, 2 * tile - 1, rng.randint(tile, 3 * goal + tile)])
        )
    sides[1] = max(member.tile.cols, min(sides[1], MOST_STEPS // sides[0]))
    outer = [rng.choice([1, 2, 3, 5]) for _ in range(rng.randint(0, 3)) if math.prod(sides) < MOST_STEPS // 30]
    sizes = [*sides, *outer]
    all_strides = []
    for steps in member.steps:
        strides = [*steps, *[None] * len(outer)]
        span = 1 + sum(abs(stride) * (size - 1) for size, stride in zip(sizes, strides, strict=True) if stride)
        for dim, size in enumerate(sizes):
            if strides[dim] is None:
                stride = span + rng.choice([0, 0, 1, 3]) + 2 * (span == 1)
                strides[dim] = rng.choice([stride, stride, -stride])
                span = stride * size
        all_strides.append(strides)
    loops = []
    for size, strides in zip(sizes, zip(*all_strides, strict=True), strict=True):
        factor = rng.choice([k for k in (1, 2, 3, 4) if size % k == 0])
        loops += [Loop(factor, strides), Loop(size // factor, tuple(stride * factor for stride in strides))]
    loops = [
        Loop(loop.size, tuple(-stride for stride in loop.strides)) if rng.random() < 0.2 else loop for loop in loops
    ]
    rng.shuffle(loops)
    return loops


def check_nest(name, loops, rng):
    """Schedule and run a nest between guard pages, compare every byte, and return the kernel that was chosen."""
    mapping, dtypes, function = MAPS[name]
    origins = []
    arrays = []
    offsets = []
    surroundings = []
    for operand, dtype in enumerate(dtypes):
        slots = np.zeros(1, int)
        for loop in loops:
            slots = np.add.outer(np.arange(loop.size) * loop.strides[operand], slots).ravel()
        origins.append(-int(slots.min(initial=0)))
        offsets.append(slots + origins[-1])
        buffer, around = guarded((int(offsets[-1].max(initial=0)) + 1) * np.dtype(dtype).itemsize, rng)
        arrays.append(buffer.view(dtype))
        surroundings.append(around)
        if dtype is np.float32:
            arrays[-1][:] = np.random.default_rng(rng.getrandbits(32)).random(len(arrays[-1]))
    initial = surroundings[0].copy()
    arrays[0][offsets[0]] = function(*[array[at] for array, at in zip(arrays[1:], offsets[1:], strict=True)])
    expected = surroundings[0].copy()
    surroundings[0][:] = initial

    step = NestStep(KernelSet(mapping, machine_for(host())), Box(tuple(origins), tuple(loops)))
    call = Call(step, tuple(map(Slot, range(len(dtypes)))))
    program = assemble(Schedule(((call,),))).scheduled()
    words = program.linked(host()).tobytes()
    assert builtin("launch")(words, pool.address(), CONSTANTS.pack(*with_fill(FILL)), tuple(map(read, arrays))) == DONE
    assert np.array_equal(surroundings[0], expected), (name, loops)
    return program.kernels[0]


@pytest.mark.parametrize("name", slow_but(MAPS, "copy of u32", "fill"))
def test_each_member_does_what_plain_loops_do(name, set_threads):
    set_threads(3)
    rng = random.Random(name)
    kernel_set = KernelSet(MAPS[name][0], machine_for(host()))
    members = members_of(kernel_set)
    chosen = {check_nest(name, nest_for(member, rng), rng) for member in members for _ in range(12)}
    unused = [member for member in members if member.kernel(kernel_set, one_cache_block=False) not in chosen]
    assert not unused


@pytest.mark.parametrize(
    "loops",
    [
        [],
        [Loop(1, (7, -9))] * 70,
        [Loop(5, (1, 1)), Loop(0, (5, 5))],
        [Loop(2, (1 << k, 1 << 15 - k)) for k in range(16)],
        [Loop(3, (3**k, 3 ** (k * 4 % 9))) for k in range(9)],
        [Loop(40, (1, 1)), Loop(40, (40, 1))],
        [Loop(40, (1, 0)), Loop(40, (40, 0))],
    ],
    ids=["no loop", "loops of one step", "empty", "bit reversal", "many loops", "sliding window", "broadcast"],
)
def test_degenerate_nests(loops):
    check_nest("copy of u32", loops, random.Random(0))
