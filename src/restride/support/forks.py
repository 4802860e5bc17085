"""Work that a fork must not cut in two.

A child has only the thread that forked. If another thread was importing a module or calling LLVM, the child
would inherit its lock, held for ever. So a fork waits until no thread is inside `with unforked:`, and every import
that is put off until its first use stands in such a block.
"""

from __future__ import annotations

import importlib
import logging  # noqa: F401  Its own hook must run after ours, since the import that a fork waits for may need it.
import os
import threading
from typing import Any


def lock() -> Any:
    """A new re-entrant lock that a fork waits for."""
    made = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=made.acquire, after_in_parent=made.release, after_in_child=made.release)
    return made


unforked = lock()


def preload(module: str) -> None:
    """For what another library would import by itself at its first use, as `np.unique` does `numpy.ma`."""
    with unforked:
        importlib.import_module(module)
