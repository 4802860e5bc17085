"""Critical sections that a fork waits for.

A child process has only the thread that forked. If another thread was importing a module or calling LLVM, the child
would inherit that thread's lock, held for ever. So a fork waits until no thread is inside `with unforked:`, and every
deferred import is made inside such a block.
"""

from __future__ import annotations

import importlib
import logging  # noqa: F401  Its fork hook must run after ours, since an import that a fork waits for may use logging.
import os
import threading
from typing import Any


def lock() -> Any:
    """Return a new re-entrant lock that a fork waits for."""
    new_lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=new_lock.acquire, after_in_parent=new_lock.release, after_in_child=new_lock.release)
    return new_lock


unforked = lock()


def preload(module: str) -> None:
    """Safely import a module that another library would import lazily, as `np.unique` imports `numpy.ma`."""
    with unforked:
        importlib.import_module(module)
