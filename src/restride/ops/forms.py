"""Verbs that other forms may take over, where an operand cannot be read here and now."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, cast

from restride.arrays.tracing import Function, eagerly, is_compiling
from restride.errors import UnreadableError

FORMS: dict[str, list[Callable[..., Any]]] = {}
"""By the verb's name. `interop` adds them. A form takes the verb's arguments, and may answer `NotImplemented`."""


def with_forms(eager: Function) -> Function:
    """The forms are asked only under `torch.compile` or after a refusal, so an ordinary call pays nothing for them."""
    forms = FORMS.setdefault(eager.__name__, [])

    @functools.wraps(eager)
    def verb(*arguments: Any, **options: Any) -> Any:
        if not ("torch._dynamo" in sys.modules and is_compiling()):
            try:
                return eager(*arguments, **options)
            except UnreadableError:
                pass
        for form in forms:
            if (result := form(*arguments, **options)) is not NotImplemented:
                return result
        return eagerly(eager, *arguments, **options) if is_compiling() else eager(*arguments, **options)

    return cast(Function, verb)
