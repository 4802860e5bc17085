"""Two fuzzers, which share the time.

    python tools/fuzz.py [MINUTES [FIRST_SEED]] [--only kernels|parsers]

kernels: random layouts, types, options and schedules against the reference, between guard pages.
parsers: damaged texts, each of which must give a result or an `rs.Error` within a second of CPU time and 512 MiB.

Batches run in child processes, so that a crash names its seed too. Run that seed again to see the fault.
"""

import argparse
import faulthandler
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

KERNEL_BATCH, PARSER_BATCH = 500, 100_000
PARSER_SECONDS, PARSER_BYTES = 1, 512 << 20


def kernels(first, deadline, current):
    import restride as rs
    from restride.cpu.plan.map.strategies import STRATEGIES
    from restride.cpu.target import host

    from support import engine, groups, layouts, rows, slices, targets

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
    checks += groups.check_random_quantize, groups.check_random_dequantize, groups.check_random_compensation
    checks += groups.check_random_weights, slices.check_random_slices
    cpus = [None, None, targets.BASELINE, *[targets.AVX2] * host().has("avx2")]
    for current.value in range(first, first + KERNEL_BATCH):
        if time.time() > deadline:
            break
        checks[current.value % len(checks)](current.value, random.Random(-current.value).choice(cpus))


def parsers(first, deadline, current):
    from support.parsers import PARSERS, accepts, drawn

    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)  # shows where the time ran out, and ends the process
    folder = Path(os.environ["RESTRIDE_CACHE_DIR"])
    for name, parser in PARSERS.items():  # so that imports count against neither limit
        accepts(name, parser.samples[0], folder)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + PARSER_BYTES,) * 2)
    for current.value in range(first, first + PARSER_BATCH):
        if time.time() > deadline:
            break
        name, text = drawn(current.value)
        signal.setitimer(signal.ITIMER_PROF, PARSER_SECONDS)
        try:
            accepts(name, text, folder)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


def fuzz(run, minutes, first):
    deadline, current = time.time() + 60 * minutes, multiprocessing.Value("q", first - 1)
    while time.time() < deadline:
        child = multiprocessing.Process(target=run, args=(current.value + 1, deadline, current))
        child.start()
        child.join()
        if child.exitcode:
            if run is parsers:
                from support.parsers import described

                print(described(current.value), file=sys.stderr)
            how = "ran out of time" if child.exitcode == -signal.SIGPROF else f"failed, with status {child.exitcode}"
            sys.exit(f"Seed {current.value} of the {run.__name__} {how}.")
    print(f"No fault in the {run.__name__}: {current.value - first} seeds from {first}, in {minutes:g} minutes.")


def main():
    fuzzers = {"parsers": parsers, "kernels": kernels}
    command = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    command.add_argument("minutes", nargs="?", type=float, default=20)
    command.add_argument("first_seed", nargs="?", type=int, default=random.randrange(10**12))
    command.add_argument("--only", choices=fuzzers)
    given = command.parse_args()
    chosen = [run for name, run in fuzzers.items() if given.only in (None, name)]
    with tempfile.TemporaryDirectory() as os.environ["RESTRIDE_CACHE_DIR"]:
        for run in chosen:
            fuzz(run, given.minutes / len(chosen), given.first_seed)


if __name__ == "__main__":
    main()
