"""Random layouts, types, options and schedules against the reference, between guard pages.

    python tools/fuzz.py [MINUTES [FIRST_SEED]]

Batches run in child processes, so that a crash names its seed too. Run that seed again to see the fault.
"""

import faulthandler
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

BATCH = 500


def run(first, deadline, current):
    import restride as rs
    from restride.cpu.plan.reorder.strategies import STRATEGIES
    from restride.cpu.target import host

    from support import engine, layouts, rows, targets

    def large(seed, target):
        """With the planner's own choices, on several threads."""
        rng = random.Random(seed)
        shape, dtype = layouts.random_shape(rng, 1_000_000), rng.choice(layouts.WIDTHS)
        src, dst = (layouts.random_layout(rng, shape, dtype, plain=True) for _ in range(2))
        engine.check_reorder(src, dst, rng, target=target)

    def typical(seed, target):
        """A problem that some strategy is for, which random layouts seldom are."""
        rng = random.Random(seed)
        strategy, types = rng.choice(list(STRATEGIES)), engine.random_types(rng)
        src, dst = layouts.strategy_example(strategy, rng, *(types if rng.random() < 0.6 else types[:1] * 2))
        options, values = engine.random_options(rng, src.shape, src.dtype, dst.dtype) if seed % 2 else ({}, {})
        engine.check_reorder(src, dst, rng, engine.random_choices(rng, strategy), target, None, options, values)

    faulthandler.enable()
    rs.set_threads(3)
    checks = engine.check_random_reorder, engine.check_random_conversion, rows.check_random_softmax, large, typical
    cpus = [None, None, targets.BASELINE, *[targets.AVX2] * host().has("avx2")]
    for current.value in range(first, first + BATCH):
        if time.time() > deadline:
            break
        checks[current.value % len(checks)](current.value, random.Random(-current.value).choice(cpus))


def main(minutes=20, seed=None):
    first = random.randrange(10**12) if seed is None else int(seed)
    deadline, current = time.time() + 60 * float(minutes), multiprocessing.Value("q", first - 1)
    with tempfile.TemporaryDirectory() as os.environ["RESTRIDE_CACHE_DIR"]:
        while time.time() < deadline:
            child = multiprocessing.Process(target=run, args=(current.value + 1, deadline, current))
            child.start()
            child.join()
            if child.exitcode:
                sys.exit(f"Seed {current.value} failed, with status {child.exitcode}.")
    print(f"No fault in seeds {first} to {current.value - 1}: {current.value - first} problems in {minutes} minutes.")


if __name__ == "__main__":
    main(*sys.argv[1:])
