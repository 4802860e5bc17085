"""Living with torch's recorders: a call is recorded as an operator, or runs outside them, or is refused.

`torch.compile` must be kept out of our code, where it would take addresses for values.

torch's private functions are all found here, through `_private`. They only make the answer quicker or the refusal
clearer. Where a release lacks one, we take it that something may be recording, and ask torch's public functions.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from restride.errors import DTypeError, UnreadableError

Function = TypeVar("Function", bound=Callable[..., Any])


_thread = threading.local()  # `is_eager` within `eagerly`


def _private(torch: Any, path: str, otherwise: Any = None) -> Any:
    found = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return otherwise if found is None else found


def is_traced() -> bool:
    """Whether `torch.compile` is tracing this code.

    `torch.compiler.is_compiling` would not do, since that holds in every thread while any one of them compiles.
    """
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def is_compiling() -> bool:
    """The same, or that it may be running this code as it is while it lies in wait for the frames that it calls."""
    if "torch._dynamo" not in sys.modules:
        return False
    if is_traced():
        return True
    hook = _private(sys.modules["torch"], "_C._dynamo.eval_frame.get_eval_frame_callback")
    return bool(hook()) if hook else not getattr(_thread, "is_eager", False)


def eagerly(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Break the graph, and run the function as it is."""
    return sys.modules["torch"].compiler.disable(_marked)(function, arguments, options)


def _marked(function: Callable[..., Any], arguments: Any, options: Any) -> Any:
    before, _thread.is_eager = getattr(_thread, "is_eager", False), True
    try:
        return function(*arguments, **options)
    finally:
        _thread.is_eager = before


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
    return (source.requires_grad and torch.is_grad_enabled()) or is_traced() or is_graphed(torch)


def is_graphed(torch: Any) -> bool:
    """Whether `jit.trace`, `make_fx` or an export is at work. They take all but torch's operators for constants."""
    proxies = getattr(sys.modules.get("torch.fx.experimental.proxy_tensor"), "get_proxy_mode", None)
    return bool(torch.jit.is_tracing() or (proxies and proxies() is not None))


def check_recordable(torch: Any, tensor: Any) -> None:
    """Our operators have a rule for reverse mode alone. Without one, torch takes a tangent to be zero.

    A transform that goes unnoticed here hands us a tensor with no memory, which is refused as such.
    """
    level = _private(torch, "autograd.forward_ad._current_level")
    is_dual = torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None if level is None else level >= 0
    if is_dual or _private(torch, "_C._are_functorch_transforms_active", bool)():
        raise DTypeError(
            "restride differentiates in reverse mode, by torch.autograd, and does not run under forward-mode AD or "
            "the transforms of torch.func. Use torch's own operators there."
        )


def watchers(torch: Any) -> tuple[Any, ...]:
    """Quick tests for a tracer, two kinds of mode and a transform, and the module that counts forward-mode levels."""
    names = "_is_tracing", "_len_torch_dispatch_stack", "_len_torch_function_stack", "_are_functorch_transforms_active"
    has_levels = _private(torch, "autograd.forward_ad._current_level") is not None
    levels = torch.autograd.forward_ad if has_levels else SimpleNamespace(_current_level=0)
    return *[_private(torch, f"_C.{name}", lambda: True) for name in names], levels


def check_unrecorded(tensor: Any) -> None:
    """That torch will not miss what we do with this tensor's memory."""
    torch = sys.modules["torch"]
    check_recordable(torch, tensor)
    if (tensor.requires_grad and torch.is_grad_enabled()) or is_graphed(torch):
        raise UnreadableError(
            "The tensor needs a gradient or is being traced, and this call would go unseen: only softmax, log_softmax, "
            "ascontiguous and rearrange are recorded, without out= or a 4-bit type. Pass x.detach() or use "
            "torch.no_grad(); under a tracer, make the call before or after the traced function."
        )


def empty_strided(torch: Any, device: str) -> Callable[[Any, Any, Any], Any]:
    """Takes a shape, strides and a type. On the CPU it is Inductor's own, at a third of the public one's cost."""
    direct = _private(torch, "_C._dynamo.guards._empty_strided_cpu") if device == "cpu" else None
    return direct or (lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device))


def raw_stream(torch: Any) -> Callable[[int], int]:
    """Gives the current stream of the GPU with that number. The public way takes 5 microseconds."""
    direct = _private(torch, "_C._cuda_getCurrentRawStream")
    return direct or (lambda index: torch.cuda.current_stream(index).cuda_stream)
