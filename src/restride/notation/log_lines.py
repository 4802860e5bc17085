"""What a line from another program's log says of a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from restride.dtypes import DType, as_dtype
from restride.errors import DTypeError, LayoutError
from restride.notation.nesting import Nest, Placement, Request

# As XLA, MLIR and torch.compile spell them, in small letters.
TYPES = {"pred": "bool", "b8": "bool", "i1": "bool", "f8e4m3fn": "f8_e4m3", "f8e5m2": "f8_e5m2", "f8e8m0fnu": "e8m0"}
TYPES |= {"f4e2m1fn": "f4_e2m1", "f8e4m3fnuz": "f8_e4m3fnuz", "f8e5m2fnuz": "f8_e5m2fnuz"}
TYPES |= {f"{sign}i{bits}": f"{sign}{bits}" for sign in "su" for bits in (4, 8, 16, 32, 64)}

TYPES |= {"i4": "s4", "i8": "s8"}  # which count bits in a layout's text, as in MLIR

ANY_SIZE = range(1 << 63)


class UnknownTypeError(LayoutError, DTypeError):
    """In a layout's text, a bad type is a fault of the text too."""


def type_named(name: str) -> DType:
    try:
        return as_dtype(TYPES.get(name.lower(), name))
    except DTypeError as error:
        raise UnknownTypeError(*error.args) from None


class Quantization(NamedTuple):
    """A code stands for `(code - zero_point) * scale`."""

    scale: float | None  # None if the line says that the tensor is quantised, but prints no usable scale
    zero_point: float = 0


class LogLine(NamedTuple):
    """The facts in a line. It may leave some open: CuTe prints only a width, and RKNN only the blocks of channels."""

    meaning: Callable[[Request], Nest | Placement]
    types: Sequence[DType] = ()  # the types that agree with the line; the first is the default
    sizes: Sequence[range] | None = None  # for each dim, the sizes that agree with the line; the last is the default
    remarks: Sequence[str] = ()  # for `explain` to show
    shape_caveat: str = ""  # why the default shape may include slots that hold no elements
    quantization: Quantization | None = None

    @property
    def notes(self) -> list[str]:
        """What a reader should know of the line, beyond its layout."""
        notes = [*self.remarks]
        if len(self.types) > 1 and self.sizes is not None:
            notes.append(f"The line gives only the width, {self.types[0].bits} bits, and not the type.")
        if self.shape_caveat:
            notes.append(self.shape_caveat)
        if self.quantization and self.quantization.scale:
            scale, zero_point = self.quantization
            notes.append(f"Its values are read as with --scale {scale} --zero-point {zero_point:g}.")
        return notes

    @property
    def shape(self) -> tuple[int, ...] | None:
        return None if self.sizes is None or ANY_SIZE in self.sizes else tuple([sizes[-1] for sizes in self.sizes])

    def accepts_shape(self, shape: Sequence[int]) -> bool:
        return self.sizes is None or (len(shape) == len(self.sizes) and all(map(range.__contains__, self.sizes, shape)))

    def placed(self, request: Request) -> Nest | Placement:
        shape, dtype = tuple(request.shape), request.dtype.stored_as_bits
        if self.types and dtype not in self.types:
            said = self.types[0] if len(self.types) < 3 else f"{self.types[0].bits} bits wide"
            raise LayoutError(f"The line says that the tensor is {said}, but its type is {dtype}. Make them agree.")
        if self.sizes is not None and not self.accepts_shape(shape):
            said = ", ".join("?" if sizes == ANY_SIZE else str(sizes[-1]) for sizes in self.sizes)
            raise LayoutError(f"The line says that the shape is ({said}), but it is {shape}. Make them agree.")
        return self.meaning(request)


def sizes_of(words: Sequence[str], line: str) -> list[range]:
    """From whole numbers, with `?` for any."""
    words = [word.strip() for word in words]
    if odd := [word for word in words if not (word == "?" or (word.isascii() and word.isdecimal() and len(word) < 20))]:
        raise LayoutError(
            f"The {line} has {odd[0][:40]!r} where a number belongs. If it is a symbol, put its value in."
        )
    return [ANY_SIZE if word == "?" else range(int(word), int(word) + 1) for word in words]


def listed(text: str) -> list[str]:
    """The items between commas."""
    return text.strip().removesuffix(",").split(",") if text.strip() else []
