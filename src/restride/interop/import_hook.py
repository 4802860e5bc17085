"""Run a callback once an optional library has been imported, without importing that library."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

Callback = Callable[[ModuleType], None]


def when_imported(name: str, callback: Callback) -> None:
    """Call `callback(module)` now if the module is already imported, and otherwise at the end of its import."""
    if sys.modules.get(name) is None:
        sys.meta_path.insert(0, _Finder(name, callback))
    else:
        callback(importlib.import_module(name))  # This waits if another thread is still importing the module.


class _Finder:
    """A finder that locates one module through the other finders, and wraps the module's loader.

    It stays installed, because `importlib.util.find_spec` also asks for specs, and never runs them.
    """

    def __init__(self, name: str, callback: Callback) -> None:
        self._name = name
        self._callback = callback
        self._is_searching = False  # Python holds its import lock while it calls a finder

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching or name in sys.modules:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = cast(Any, _Loader(spec.loader, self._callback))
        return spec


class _Loader:
    """A proxy for the module's own loader that runs the callback after the module's body."""

    def __init__(self, loader: Any, callback: Callback) -> None:
        self._loader = loader
        self._callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = self._loader
        module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)
