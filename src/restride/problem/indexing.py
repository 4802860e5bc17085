"""Moving slices by index along one dim. The indices are an operand, so a new table of them is the same problem."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, get_args

from restride.errors import DTypeError, LayoutError
from restride.ir.passes import Negative, Shape
from restride.layout import Layout
from restride.layout.checks import checked_axis
from restride.problem.base import BaseProblem, check_convertible, check_destination


@dataclass(frozen=True, repr=False)
class IndexedProblem(BaseProblem):
    """Step k along the axis of one side goes with step `indices[k]` of the other, which is the `indexed` one."""

    indexed: ClassVar[str]
    _outputs, _inputs, _optional = ("dst",), ("src", "indices"), ()

    src: Layout
    indices: Layout
    dst: Layout
    axis: Shape
    negative: Negative = "wrap"  # Keys and pickles omit a default, so this one must never change.

    def __post_init__(self) -> None:
        self._rebase()
        if self.negative not in get_args(Negative):
            raise LayoutError(f"negative is one of {', '.join(get_args(Negative))}, and not {self.negative!r}.")
        whole, part = (self.src, self.dst) if self.indexed == "src" else (self.dst, self.src)
        vars(self)["axis"] = (axis := checked_axis(self.axis, whole.shape),)
        check_indices(self.indices)
        if part.shape != (wanted := with_size(whole.shape, axis, self.indices.size)):
            raise LayoutError(
                f"{self.indices.size} slices along dim {axis} of {whole.shape} have the shape {wanted}, but the "
                f"{'destination' if part is self.dst else 'source'} has {part.shape}. Nothing is broadcast: "
                "make them agree."
            )
        check_convertible(self.src.dtype, self.dst.dtype)
        check_destination(self.dst)


@dataclass(frozen=True, repr=False)
class TakeProblem(IndexedProblem):
    """`dst[..., k, ...] = src[..., indices[k], ...]`, or zero bits for a skipped index. Padding is filled."""

    operation: ClassVar[str] = "take"
    indexed: ClassVar[str] = "src"


@dataclass(frozen=True, repr=False)
class PutProblem(IndexedProblem):
    """`dst[..., indices[k], ...] = src[..., k, ...]`, unless the index is skipped. Padding is not written."""

    operation: ClassVar[str] = "put"
    indexed: ClassVar[str] = "dst"


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def check_indices(indices: Layout) -> None:
    if not indices.dtype.is_integer or indices.dtype.stored_as_bits.bits < 8:
        mend = "For a mask, give its nonzero places" if indices.dtype == "bool" else "Convert them to s32 or s64"
        raise DTypeError(f"The indices hold {indices.dtype.stored_as_bits}, and must be integers. {mend}.")
    if indices.ndim != 1 or (indices.strides is None and indices.size):
        raise LayoutError(
            f"The indices are {indices}, and must be a plain vector. Flatten them, and reshape the result; for one "
            "slice, give [index]."
        )
