"""Run the property tests and the parsers' fuzzer on new seeds.

    python tools/fuzz.py [MINUTES [FIRST_SEED]] [--only cpu|gpu|parsers]

cpu: every property in tests/support/properties.py, on this CPU and on the emulated ones. It gets half of the time.
gpu: the properties of kernels, on a GPU if there is one, or else in Triton's interpreter.
parsers: damaged texts, each of which must give a result or an `rs.Error` within a second of CPU time and 512 MiB.

Batches run in child processes, so that a crash names its seed too. To see a fault again, start from that seed.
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
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import restride as rs

from support import parsers, properties
from support.targets import name_of

PARSER_SECONDS = 1
PARSER_BYTES = 512 << 20


class Fuzzer(NamedTuple):
    check_seeds: Callable  # runs in a child process, and takes the seeds and a temporary folder
    describe: Callable  # says what a seed stands for
    batch_size: int  # the seeds for one child process, which never unloads a kernel
    share: int  # its weight when the time is divided


def check_cpu_seeds(seeds, folder):
    rs.set_threads(3)
    for seed in seeds:
        properties.check_on_cpu(seed, folder)


def describe_cpu_seed(seed):
    check, cpu = properties.cpu_case(seed)
    return f"{check.__name__} on {name_of(cpu)}"


def check_gpu_seeds(seeds, folder):
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
        warnings.filterwarnings("ignore", "All-NaN slice")  # Triton's interpreter reduces with np.nanmax
    for seed in seeds:
        properties.check_on_gpu(seed)


def describe_gpu_seed(seed):
    return properties.gpu_property(seed).__name__


def check_parser_seeds(seeds, folder):
    faulthandler.register(signal.SIGPROF, chain=True)  # shows where the time ran out, and ends the process
    for name, parser in parsers.PARSERS.items():  # so that imports count against neither limit
        parsers.accepts(name, parser.samples[0], folder)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + PARSER_BYTES,) * 2)
    for seed in seeds:
        name, text = parsers.drawn(seed)
        signal.setitimer(signal.ITIMER_PROF, PARSER_SECONDS)
        try:
            parsers.accepts(name, text, folder)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


FUZZERS = {
    "parsers": Fuzzer(check_parser_seeds, parsers.described, batch_size=100_000, share=1),
    "cpu": Fuzzer(check_cpu_seeds, describe_cpu_seed, batch_size=500, share=2),
    "gpu": Fuzzer(check_gpu_seeds, describe_gpu_seed, batch_size=500, share=1),
}


def run_batch(fuzzer, last_seed, deadline, folder):
    """Check the seeds after `last_seed`, a shared value from which the parent learns the seed that failed."""

    def seeds():
        for _ in range(fuzzer.batch_size):
            if time.time() > deadline:
                return
            last_seed.value += 1
            yield last_seed.value

    faulthandler.enable()
    fuzzer.check_seeds(seeds(), folder)


def fuzz(name, minutes, first_seed, folder):
    fuzzer = FUZZERS[name]
    deadline = time.time() + 60 * minutes
    last_seed = multiprocessing.Value("q", first_seed - 1)
    while time.time() < deadline:
        child = multiprocessing.Process(target=run_batch, args=(fuzzer, last_seed, deadline, folder))
        child.start()
        child.join()
        if child.exitcode:
            print(fuzzer.describe(last_seed.value), file=sys.stderr)
            how = "ran out of time" if child.exitcode == -signal.SIGPROF else f"failed, with status {child.exitcode}"
            sys.exit(f"Seed {last_seed.value} of the {name} fuzzer {how}.")
    count = last_seed.value + 1 - first_seed
    print(f"The {name} fuzzer found no fault in {count} seeds from {first_seed}, in {minutes:g} minutes.", flush=True)


def main():
    command = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    command.add_argument("minutes", nargs="?", type=float, default=20)
    command.add_argument("first_seed", nargs="?", type=int, default=random.randrange(10**12))
    command.add_argument("--only", choices=FUZZERS)
    arguments = command.parse_args()
    names = [arguments.only] if arguments.only else list(FUZZERS)
    if "cpu" in names:
        for cpu in properties.CPUS:
            if not properties.can_run(cpu):
                print(f"This machine cannot run kernels for {name_of(cpu)}, so they are not fuzzed.", flush=True)
    total_share = sum(FUZZERS[name].share for name in names)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RESTRIDE_CACHE_DIR"] = folder
        for name in names:
            fuzz(name, arguments.minutes * FUZZERS[name].share / total_share, arguments.first_seed, Path(folder))


if __name__ == "__main__":
    main()
