"""Time restride beside the peers that are installed, and beside a plain copy. docs/performance.md has the method."""

import argparse
import json
import os
import platform
import statistics
from pathlib import Path

SEEDS = (107, 108, 109)  # Those below 100 are for tuning. Once these have shaped a rule, move on to others.
LATER_SEEDS = (104, 105, 106)
MOVED_ON = ("softmax", "attention", "paged", "quantize", "dequantize")  # prefixes of the suites that use those


def figures(rows):
    """The geometric mean and the worst case: of the lead over each case's best peer, and of the share of copy speed."""
    leads = [min(row["peers"].values()) / row["own"] for row in rows if row["peers"]]
    shares = [row["copy"] / row["own"] for row in rows if row["copy"]]
    return [(statistics.geometric_mean(each), min(each)) if each else None for each in (leads, shares)]


def _line(row):
    lead, share = figures([row])
    words = [f"{row['case']:64} {row['own'] * 1e6:9.1f} us"]
    words += [f"{lead[0]:5.2f}x {min(row['peers'], key=row['peers'].get)}"] if lead else []
    return " | ".join(words + ([f"{share[0]:.0%} of copy"] if share else []))


def _hide_avx512():
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features()
    features.update({name: False for name in features if name.startswith(("avx512", "avx10", "evex"))})
    llvm.get_host_cpu_features = lambda: features


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help="by default all")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--seeds", type=int, nargs="+", help="from which the cases are drawn")
    parser.add_argument("--avx2", action="store_true", help="on a CPU with AVX-512, compile as if it had none")
    parser.add_argument("--json", type=Path, help="a file for the results, which report.py reads")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = os.environ["RESTRIDE_NUM_THREADS"] = str(arguments.threads)

    if arguments.avx2:
        _hide_avx512()

    import llvmlite

    import measuring  # only now, because thread pools read those settings as they load
    import peers
    from restride.cpu.target import host
    from suites import SUITES

    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"There is no suite {unknown.pop()}. There are: {', '.join(SUITES)}.")
    versions = {"Python": platform.python_version(), "llvmlite": llvmlite.__version__} | peers.versions()
    print(f"{host().name}, threads: {arguments.threads}")
    print(", ".join(f"{name} {version or 'is not installed'}" for name, version in versions.items()))
    if measuring.copy_library() is None:
        print("There is no C compiler with OpenMP, so the copy is NumPy's, on one thread.")
    results = {}
    for name in arguments.suites or SUITES:
        print(f"\n{name}")
        results[name] = []
        for row in SUITES[name](arguments.seeds or (LATER_SEEDS if name.startswith(MOVED_ON) else SEEDS)):
            results[name].append(row._asdict())
            print(_line(row._asdict()), flush=True)
        lead, share = figures(results[name])
        if lead:
            print(f"{name}: {lead[0]:.2f}x the best peer, at worst {lead[1]:.2f}x")
        if share:
            print(f"{name}: {share[0]:.0%} of copy speed, at worst {share[1]:.0%}")
    if arguments.json:
        document = {"cpu": host().name, "threads": arguments.threads, "seeds": arguments.seeds or SEEDS}
        document |= {"versions": versions, "suites": results}
        arguments.json.write_text(json.dumps(document, indent=1))


if __name__ == "__main__":
    main()
