"""From a kernel's text to something that can be launched. All that needs Triton is here."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import linecache
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from restride.arrays.tracing import raw_stream
from restride.errors import Error, LayoutError
from restride.gpu.emit.kernels import Kernel
from restride.gpu.target import Target
from restride.store import kernels
from restride.support import forks

try:
    triton, language = importlib.import_module("triton"), importlib.import_module("triton.language")
except ImportError as error:
    raise Error("A GPU needs Triton, which GPU builds of torch bring. Install it with restride[gpu].") from error

Start = Callable[..., object]  # takes a kernel's arguments, and `stream=`

_interpreting = forks.lock()  # Triton's interpreter patches `triton.language` and keeps the program id in a global


def check_version(target: Target) -> None:
    """Refuse a Triton that is too old to compile correct kernels for the target."""
    installed = tuple(map(int, re.findall("[0-9]+", triton.__version__)[:2]))
    if installed < target.oldest_triton:
        needed = ".".join(map(str, target.oldest_triton))
        gpu = f"sm_{target.architecture}" if target.backend == "cuda" else "a GPU"
        raise Error(
            f"restride needs Triton {needed} or later for {gpu}, and {triton.__version__} is installed. "
            f"Upgrade to a torch that brings it, or run: pip install 'triton>={needed}'"
        )


check_version(Target())


def is_interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


@functools.lru_cache(maxsize=1024)
def _function(text: str) -> Any:
    """Triton reads a function's source, so it is given its lines. The store's copy is for people to read."""
    name, names = hashlib.sha256(text.encode()).hexdigest()[:32], {"tl": language, "__name__": __name__}
    if kernels.load(name) is None:
        kernels.save(name, kernels.StoredKernel(f"Triton source: {text.partition('(')[0]}", text.encode()))
    path = f"restride-{name}.py"
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    exec(compile(text, path, "exec"), names)
    return triton.jit(names.popitem()[1])


def compiled(kernel: Kernel, target: Target) -> Any:
    """It needs no GPU. Fusing is off: a product that is fused with a sum has other bits."""
    if is_interpreted():
        raise LayoutError("Triton's interpreter compiles nothing. Unset TRITON_INTERPRET.")
    check_version(target)
    function, backends = _function(kernel.text), importlib.import_module("triton.backends.compiler")
    source = triton.compiler.ASTSource(function, dict(zip(function.arg_names, kernel.types, strict=True)))
    options = {"num_warps": kernel.warps, "enable_fp_fusion": False}
    options |= {"debug": True, "sanitize_overflow": False}  # Triton keeps our assertions only in debug mode
    try:
        return triton.compile(source, backends.GPUTarget(*target, target.warp), options)
    except (RuntimeError, triton.errors.TritonError) as error:
        raise Error(
            f"Triton {triton.__version__} could not compile a kernel for {target.backend} {target.architecture}. "
            "Check the target's name, and that this Triton knows it."
        ) from error


class Device:
    """A GPU of this machine, by torch's name for it."""

    def __init__(self, name: str) -> None:
        self._torch, driver = importlib.import_module("torch"), triton.runtime.driver.active
        self._current = self._torch.cuda.current_device
        self._index = int(name.partition(":")[2] or self._current())
        self.stream = functools.partial(raw_stream(self._torch), self._index)
        with self.entered():
            found = driver.get_current_target()
        self.target, self._loaded = Target(found.backend, found.arch), dict[Kernel, Any]()

    def is_current(self) -> bool:
        return bool(self._current() == self._index)

    def entered(self) -> contextlib.AbstractContextManager[object]:
        entered: contextlib.AbstractContextManager[object] = self._torch.cuda.device(self._index)
        return entered

    def start(self, kernel: Kernel, programs: int) -> Start:
        """A kernel is never let go, even by threads that race here: a captured graph may still use it."""
        if kernel not in self._loaded:
            self._loaded.setdefault(kernel, compiled(kernel, self.target))
        with self.entered():
            start: Start = self._loaded[kernel][programs, 1, 1]
        return start

    def scratch(self, nbytes: int) -> Any:
        """From torch's allocator, which keeps it from other streams until this one is done with it."""
        return self._torch.empty(nbytes, dtype=self._torch.uint8, device=self._index)


class Interpreter(Device):
    """It runs kernels on the host's memory."""

    def __init__(self) -> None:
        self._torch, self.target, self.stream = importlib.import_module("torch"), Target(), functools.partial(int)

    def is_current(self) -> bool:
        return True

    def start(self, kernel: Kernel, programs: int) -> Start:
        def start(*arguments: int, stream: object) -> None:
            with _interpreting, np.errstate(all="ignore"):  # a GPU does not report overflow or NaN either
                _function(kernel.text)[(programs,)](*arguments)

        return start

    def scratch(self, nbytes: int) -> Any:
        return self._torch.empty(nbytes, dtype=self._torch.uint8)


_devices: dict[str, Device] = {}


def device_named(name: str) -> Device:
    return _devices.get(name) or _devices.setdefault(name, Interpreter() if is_interpreted() else Device(name))


def target_of(name: str) -> Target:
    """That of one of this machine's GPUs, if it has any."""
    has_gpu = not is_interpreted() and importlib.import_module("torch").cuda.is_available()
    return device_named(name).target if has_gpu else Target()
