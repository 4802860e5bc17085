"""What is read from an array of any library: where its memory is, and the metadata that choose a plan for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple, Protocol

from numpy.typing import NDArray

from restride.dtypes import DType
from restride.errors import DTypeError, LayoutError

Array = NDArray[Any]
Shape = tuple[int, ...]

Metadata = tuple[Any, ...]
"""An array's `(kind, dtype, shape, strides)`, just as its library gives them. They are hashed, and not yet checked."""


class Buffer(NamedTuple):
    """Some memory, on any device. The CPU's launcher reads the first three fields."""

    address: int  # of the element at index 0
    start: int  # the bounds: so many bytes from this address are known to exist
    nbytes: int
    writable: bool  # meaningful only if it was read as `aliased`
    library: ArrayLibrary  # the library that it came from, and so its device
    owner: Any  # that library's array, which keeps the memory alive
    metadata: Metadata = ()

    def moved(self, nbytes: int) -> Buffer:
        return self._replace(address=self.address + nbytes)


Fields = tuple[int, int, int, bool, "ArrayLibrary", Any, Metadata]
"""A `Buffer`, or its fields as a plain tuple. That is five times as quick to make, which shows in a small call."""

ADDRESS: Final = 0
WRITABLE: Final = 3
LIBRARY: Final = 4
OWNER: Final = 5
METADATA: Final = 6


Allocator = Callable[[], tuple[Any, tuple[Fields, ...]]]
"""Makes a call's result, and returns it with the buffer of each output that it holds."""


class ArrayLibrary(Protocol):
    """A library whose arrays we take and return, on one device."""

    def __hash__(self) -> int: ...

    @property
    def device(self) -> str:
        """Either "cpu", or a name such as "cuda:0"."""

    def element_strides(self, shape: Shape, strides: Shape, dtype: DType) -> Sequence[int]:
        """The strides in an array's metadata, counted in elements."""

    def allocator(self, shape: Shape, strides: Shape, dtype: DType) -> Allocator:
        """For arrays with these packed strides, which count elements."""

    def new_bytes(self, count: int, *, zeroed: bool) -> tuple[Any, Fields]:
        """Memory that starts on a cache line, in the form that `bytes_of` gives."""

    def bytes_of(self, buffer: Buffer, low: int, end: int) -> Any:
        """The bytes between two distances from a buffer's address: a NumPy array, or on a GPU a torch tensor."""

    def typed(self, memory: Any, dtype: DType, shape: Shape) -> Any:
        """Such bytes as a row-major array of this library."""

    def place(self, owner: Any) -> int | None:
        """Where the library now keeps this array, if it can move one that we hold."""

    def written(self, owner: Any) -> None:
        """Tell the library that its array was changed behind its back."""


def check_within(buffer: Fields, low: int, end: int) -> None:
    """That the bytes between two distances from the buffer's address exist."""
    address, start, nbytes = buffer[:3]
    if low < end and not (0 < start <= address + low and address + end <= start + nbytes):
        raise LayoutError(
            f"The tensor reaches {address + end - start} bytes into its storage, which holds {nbytes}. "
            "It has been shrunk under the tensor, as FSDP does. Make it whole first."
        )


def check_aligned(address: int, width: int) -> None:
    if address % width:
        raise LayoutError(f"On a GPU, these elements must start at multiples of {width} bytes. Clone the buffer.")


def on_device_error(device: str) -> DTypeError:
    return DTypeError(
        f"The tensor is on {device}, where nothing is compared, guessed or saved, and where "
        "alpha, beta, fill and a softmax's scale are numbers of the host's. Bring it over with x.cpu()."
    )
