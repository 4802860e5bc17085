"""From a problem's grids to calls of the Triton kernels."""

from __future__ import annotations

import importlib
import inspect
import math
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from restride.arithmetic.constants import scalar_offset
from restride.arithmetic.reductions import DIAGONAL
from restride.arithmetic.transfer import Transfer, transfer_of
from restride.errors import Error, LayoutError
from restride.floats import encode
from restride.gpu.grids import Grid, Walk
from restride.problem import Problem, ReorderProblem, RowProblem, SoftmaxProblem
from restride.problem.parameters import PARAMETERS

try:
    triton = importlib.import_module("triton")
except ImportError as error:
    raise Error("A GPU needs Triton, which GPU builds of torch bring. Install it with restride[gpu].") from error

from restride.gpu.move import move
from restride.gpu.recipes import Recipe
from restride.gpu.softmax import softmax

_STILL = Walk(0, (), (), ())


def is_interpreted() -> bool:
    return not isinstance(move, triton.JITFunction)


class Memory(NamedTuple):
    slots: Any  # a flat tensor of signed integers as wide as an element, or as a part of a complex one
    origin: int  # the slot of the element at index 0


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: dict[str, Any]

    def __call__(self) -> None:
        self.kernel[(self.programs,)](**self.arguments)

    def source(self, stage: str) -> str:
        """Its compiled forms are for the current device."""
        if stage == "triton":
            return inspect.getsource(self.kernel.fn)
        if is_interpreted():
            raise LayoutError(f"Triton's interpreter compiles nothing, so it has no {stage}. Unset TRITON_INTERPRET.")
        compiled = self.kernel.run(grid=(self.programs,), warmup=True, **self.arguments).asm
        if stage not in compiled:
            raise LayoutError(f"This GPU has no {stage}: 'ptx' is NVIDIA's, and 'amdgcn' is AMD's. Ask for the other.")
        return str(compiled[stage])


def recipe_of(problem: Problem, grid: Grid) -> Recipe:
    (dst,), inputs = ([layout.dtype for layout in each.values()] for each in problem.signature[:2])
    if grid.reduces:
        assert isinstance(problem, RowProblem)
        return Recipe.of(dst, *inputs, log=problem.log, zero_if_masked=problem.masked == "zero")
    transfer = transfer_of(problem) if isinstance(problem, ReorderProblem) else Transfer.copy(None, dst)
    if (conversion := transfer.conversion) is None:
        return Recipe.of(transfer.dst, transfer.dst, converts=False)
    options = {"computes": bool(conversion.terms), "saturate": conversion.saturate, "rounding": conversion.rounding}
    return Recipe.of(dst, *inputs, **options)


def launch_of(problem: Problem, grid: Grid, recipe: Recipe, memories: Mapping[str, Memory], constants: bytes) -> Launch:
    """`memories` are by name: the problem's operands, and its terms that lie on the device."""
    (output,), inputs = problem.signature.outputs, list(problem.signature.inputs)
    fills = not any(name in grid.walks for name in inputs)

    def word(at: int, nbytes: int) -> int:
        return int.from_bytes(constants[at : at + nbytes], "little", signed=True)

    def operand(name: str) -> Any:
        origin, *digits = grid.walks.get(name, _STILL)
        return memories[name].slots, (memories[name].origin + origin, *digits)

    def term(name: str) -> Any:
        if fills or name not in problem.signature.numbers:
            return None
        if name in memories:
            return operand(name)
        bits = encode(struct.unpack_from("d", constants, scalar_offset(name))[0], problem.working) or 0
        return (bits - (bits >> problem.working.bits - 1 << problem.working.bits),)  # as a signed integer

    # Indices run a little past the counts, and offsets with them.
    reach = max(*[len(memory.slots) for memory in memories.values()], math.prod(grid.counts) + math.prod(grid.tile))
    arguments = {
        "dst": operand(output),
        "beta": term("beta"),
        "counts": grid.counts,
        "R": recipe,
        "WIDE": reach >= 2**30,
    }
    if grid.reduces:
        arguments |= {
            "x": operand(inputs[0]),
            "dy": None if isinstance(problem, SoftmaxProblem) else operand(inputs[1]),
            "mask": operand("mask") if "mask" in inputs else None,
            "diagonal": tuple(grid.walks[DIAGONAL]) if DIAGONAL in grid.walks else None,
            "scale": term("scale"),
            "alpha": term("alpha"),
            "dst_scale": term("dst_scale"),
            "SPAN": grid.tile[0],
            "ROWS": grid.tile[1],
            "ACROSS": grid.strategy == "across rows",
            "WHOLE": grid.counts[0] <= grid.tile[0],
        }
    else:
        width = memories[output].slots.element_size()
        arguments |= {name: term(name) for name in PARAMETERS} | {
            "src": None if fills else operand("src"),
            "part": tuple(grid.walks["part"]) if "part" in grid.walks else None,
            "fill": (word(0, width), word(width, width)),
            "limits": grid.limits,
            "ROWS": grid.tile[0],
            "COLS": grid.tile[1],
            "CROSSES": grid.strategy == "transpose",
        }
    # Fused with its scaling, the greatest logit less itself would not be 0.
    arguments |= {"num_warps": min(16, max(4, math.prod(grid.tile) // 512)), "enable_fp_fusion": False}
    return Launch(softmax if grid.reduces else move, grid.programs, arguments)
