"""The one cache of plans in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

MOST_PLANS = 1024


@functools.lru_cache(maxsize=MOST_PLANS)
def cached(make: Callable[..., Any], *key: Any) -> Any:
    """Two threads that miss together both make it, and either result will do."""
    return make(*key)


forget_plans = cached.cache_clear
