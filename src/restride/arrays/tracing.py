"""Living with torch's recorders: a call is recorded as an operator, or runs outside them, or is refused.

`torch.compile` must be kept out of our code, where it would take addresses for values. torch's private functions
are all found here.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from restride.errors import DTypeError, UnreadableError

Function = TypeVar("Function", bound=Callable[..., Any])


def is_compiling() -> bool:
    """Whether torch is tracing this code, or is running it as it is but lies in wait for the frames that it calls.

    `torch.compiler.is_compiling` would not do, since that holds in every thread while any one of them compiles.
    """
    if "torch._dynamo" not in sys.modules:
        return False
    torch = sys.modules["torch"]
    if torch.compiler.is_dynamo_compiling():
        return True
    hook = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", None)
    return hook is not None and bool(hook())


def eagerly(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Break the graph, and run the function as it is."""
    return sys.modules["torch"].compiler.disable(function)(*arguments, **options)


def untraced(function: Function) -> Function:
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if "torch._dynamo" in sys.modules and is_compiling():
            return eagerly(function, *arguments, **options)
        return function(*arguments, **options)

    return cast(Function, call)


def is_recorded(source: Any) -> bool:
    """Whether this is a torch tensor whose operations are being recorded: for a gradient, or for a graph."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(source, torch.Tensor):
        return False
    return (source.requires_grad and torch.is_grad_enabled()) or is_compiling() or is_graphed(torch)


def is_graphed(torch: Any) -> bool:
    """Whether `jit.trace`, `make_fx` or an export is at work. They take all but torch's operators for constants."""
    native = torch._C
    if native._is_tracing() or native._dispatch_tls_is_dispatch_key_included(native.DispatchKey.PreDispatch):
        return True
    return native._len_torch_dispatch_stack() > 0 and bool(
        native._get_dispatch_mode(native._TorchDispatchModeKey.PROXY)
    )


def check_recordable(torch: Any) -> None:
    """Our operators have a rule for reverse mode alone. Without one, torch takes a tangent to be zero."""
    if torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        raise DTypeError(
            "restride differentiates in reverse mode, by torch.autograd, and does not run under forward-mode AD or "
            "the transforms of torch.func. Use torch's own operators there."
        )


def watchers(torch: Any) -> tuple[Any, ...]:
    """Quick tests for a tracer, two kinds of mode and a transform, and the module that counts forward-mode levels."""
    native = torch._C
    modes = native._len_torch_dispatch_stack, native._len_torch_function_stack
    return native._is_tracing, *modes, native._are_functorch_transforms_active, torch.autograd.forward_ad


def check_unrecorded(tensor: Any) -> None:
    """That torch will not miss what we do with this tensor's memory."""
    torch = sys.modules["torch"]
    check_recordable(torch)
    if (tensor.requires_grad and torch.is_grad_enabled()) or is_graphed(torch):
        raise UnreadableError(
            "The tensor needs a gradient or is being traced, and this call would go unseen: only softmax, log_softmax "
            "and ascontiguous are recorded, without out=. Pass x.detach(), or make the call under torch.no_grad()."
        )


def empty_strided(torch: Any, device: str) -> Callable[[Any, Any, Any], Any]:
    """Takes a shape, strides and a type. On the CPU it is Inductor's own, at a third of the public one's cost."""
    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None) if device == "cpu" else None
    return direct or (lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device))
