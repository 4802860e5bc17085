"""Finding the part that each of an operation's raw arguments plays in its request.

The entry point numbers the arrays among the arguments, and apart from them the floats, in the order in which it meets
them. It knows nothing of their meaning. That is found here, by following each object into the request.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from restride.arrays import READERS
from restride.cpu.entry_abi import HUGE, TINY
from restride.runtime.calls import Request


class Roles(NamedTuple):
    """The operands and floats of a request, by the entry point's numbers."""

    outputs: list[int]
    inputs: list[int]
    arrays: dict[str, int]  # the request's values that are arrays
    floats: dict[str, int]  # and those that are ordinary floats
    float_values: list[float]  # of every ordinary float, whether or not it is one of the values


def roles_in(arguments: tuple[Any, ...], describe: Callable[..., Request]) -> Roles | None:
    """Return the roles, or None if the request's arrays are not exactly those among the arguments."""
    operands: list[Any] = []
    floats: list[float] = []
    request = describe(*_distinct(arguments, operands, floats))
    operand_numbers = {id(operand): number for number, operand in enumerate(operands)}
    float_numbers = {id(value): number for number, value in enumerate(floats)}
    values = request.values or {}
    arrays = {name: value for name, value in values.items() if name != "fill" and not isinstance(value, int | float)}
    used = [id(array) for array in (*request.outputs, *request.inputs, *arrays.values())]
    if sorted(used) != sorted(operand_numbers):
        return None
    return Roles(
        outputs=[operand_numbers[id(array)] for array in request.outputs],
        inputs=[operand_numbers[id(array)] for array in request.inputs],
        arrays={name: operand_numbers[id(array)] for name, array in arrays.items()},
        floats={name: float_numbers[id(value)] for name, value in values.items() if id(value) in float_numbers},
        float_values=floats,
    )


def _distinct(argument: Any, operands: list[Any], floats: list[float]) -> Any:
    """Return the argument with a distinct object for each array and float, since one object may play two parts.

    Those objects are appended to `operands` and `floats`. A recursive closure would hold them in a reference cycle.
    """
    kind = type(argument)
    if kind in (tuple, list):
        return kind(_distinct(item, operands, floats) for item in argument)
    if kind is dict:
        return dict(_distinct(item, operands, floats) for item in argument.items())
    if kind in READERS:
        operands.append(argument[...] if any(argument is operand for operand in operands) else argument)
        return operands[-1]
    if kind is float and TINY < abs(argument) < HUGE:
        floats.append(argument + 0.0)
        return floats[-1]
    return argument
