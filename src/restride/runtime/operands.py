"""What an operand's raw metadata mean. They are made sense of only when a call has to be prepared."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from restride.arrays import ArrayLibrary, Metadata, read
from restride.arrays.buffer import on_device_error
from restride.arrays.torch_tensors import holds_pairs
from restride.dtypes import as_dtype
from restride.errors import LayoutError
from restride.layout import Layout


class Argument(NamedTuple):
    layout: Layout
    library: ArrayLibrary
    is_tensor: bool  # rather than an array


class Arguments(NamedTuple):
    """All that a verb knows of a call's arguments while it prepares it."""

    outputs: list[Argument]  # none if the result is to be allocated
    inputs: list[Argument]
    values: dict[str, Argument | None]  # None for a plain number
    device: str  # that they are all on

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: value.layout.shape if value else () for name, value in self.values.items()}

    @property
    def accumulates(self) -> bool:
        if "beta" in self.values and not self.outputs:
            raise LayoutError("beta weighs what the destination already holds, so it needs out=.")
        return "beta" in self.values


def described(metadata: Metadata) -> Argument:
    """A Tensor's metadata have its layout where an array's have its type."""
    library, held, shape, strides = metadata
    if isinstance(held, Layout):
        return Argument(held, library, True)
    if holds_pairs(held):
        return Argument(Layout._of_pairs(shape, strides), library, False)
    dtype = as_dtype(held).stored_as_bytes
    return Argument(Layout._strided(shape, dtype, library.element_strides(shape, strides, dtype)), library, False)


def arguments_of(outputs: int, values: Iterable[tuple[str, Metadata]], metadata: Iterable[Metadata]) -> Arguments:
    """`metadata` are those of so many outputs, and then of the inputs."""
    operands = [*map(described, metadata)]
    device, *others = {each.library.device: None for each in operands}
    if others:
        raise mixed_devices_error(device, *others)
    numbers = {name: described(each) if each else None for name, each in values}
    return Arguments(operands[:outputs], operands[outputs:], numbers, device)


def operand(x: Any) -> Argument:
    return described(read(x).metadata)


def check_on_host(*given: Any) -> None:
    """For the calls that look at values with NumPy."""
    for x in given:
        if (device := operand(x).library.device) != "cpu":
            raise on_device_error(device)


def mixed_devices_error(*devices: str) -> LayoutError:
    return LayoutError(
        f"The operands are on different devices: {', '.join(devices)}. Move them with x.to(device), or for a list "
        "with torch.tensor(x, device=device)."
    )
