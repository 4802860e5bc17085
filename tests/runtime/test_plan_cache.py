import numpy as np

import restride as rs
from restride.runtime import cache


def test_the_plan_cache_is_bounded_and_keeps_what_is_in_use(monkeypatch):
    monkeypatch.setattr(cache, "MOST_PLANS", 20)
    x = np.ones(3)
    rs.softmax(x)
    misses = cache.plans.misses
    for size in range(100):
        rs.plan(rs.ReorderProblem(rs.Layout(123_000 + size), rs.Layout(123_000 + size)))
        rs.softmax(x)
    assert (len(cache.plans) + len(cache.plans.old) <= 40, cache.plans.misses) == (True, misses + 100)


def test_the_plan_cache_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 1 << 20)
    cache.forget_plans()
    for size in range(1, 13):
        rs.concatenate([np.ones((size + k % 3, 2)) for k in range(100)])
    held = [*cache.plans.values(), *cache.plans.old.values()]
    assert (0 < len(held) < 12, sum(each.nbytes for each in held) <= 2 << 20) == (True, True)
