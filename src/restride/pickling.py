"""The one function that restride's pickles name, so that a class can move without breaking them.

Each `__reduce__` returns `restore`, a tag and the fields. Stored pickles depend on this module's name, on the tags and
on the order of each tag's fields. A new field goes last, with a default.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from restride.errors import FileError

Restorer = TypeVar("Restorer", bound=Callable[..., Any])

_restorers: dict[str, Callable[..., Any]] = {}


def restores(tag: str) -> Callable[[Restorer], Restorer]:
    """Register the decorated function as the one that rebuilds the values with this tag."""

    def register(function: Restorer) -> Restorer:
        _restorers[tag] = function
        return function

    return register


def reduced(tag: str, *fields: Any) -> tuple[Any, ...]:
    """Return the value that `__reduce__` must return for an object with this tag and these fields."""
    return restore, (tag, *fields)


def restore(tag: str, *fields: Any) -> Any:
    """Rebuild an object with the function that is registered for its tag."""
    if tag not in _restorers:
        raise FileError(f"The pickle holds a {tag!r}, which is from a later release. Upgrade restride.")
    return _restorers[tag](*fields)
