"""Moving slices by index along one dim. The indices are an operand, so a new table of them is the same problem."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

from restride.blocks import Block, Dim
from restride.errors import DTypeError, LayoutError
from restride.layout import Layout
from restride.layout.checks import checked_axis
from restride.problem.base import BaseProblem, check_convertible, check_destination
from restride.problem.parameters import Shape

Negative = Literal["wrap", "skip", "refuse"]  # a negative index counts from the end, marks padding, or is an error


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

    @property
    def count(self) -> int:
        return self.indices.size

    @property
    def size(self) -> int:
        """Of the dim that the indices point into."""
        return self.signature.arrays[self.indexed].shape[self.axis[0]]

    @property
    def skips(self) -> bool:
        """Whether an index can mark padding. An unsigned index is never negative."""
        return self.negative == "skip" and self.indices.dtype.family == "signed"

    @property
    def along(self) -> dict[str, Dim]:
        """The blocks of the axis, in the destination and in the source."""
        return {name: getattr(self, name).dim_blocks[self.axis[0]] for name in ("dst", "src")}

    def held_still(self, name: str, count: int) -> Layout:
        """The first slice of one side, repeated so many times along the axis."""
        layout, (axis,) = getattr(self, name), self.axis
        dims = [*layout.written_blocks[:axis], (Block(count, 0),), *layout.written_blocks[axis + 1 :]]
        return Layout._assemble(with_size(layout.shape, axis, count), layout.dtype, dims, layout.offset)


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
