"""Write the tables of docs/performance.md, and its chart, from the results of `make bench`.

python benchmarks/report.py build/bench-1.json build/bench-2.json build/bench-avx2.json

Each table names its machine, and is rewritten only if the files have all of its suites.
The third file is optional, and adds a column to the first table.
"""

import json
import re
import sys
from pathlib import Path

from run import figures

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = {"permute": "#1f77b4", "blocked": "#2ca02c", "convert": "#9467bd", "zeropad": "#8c564b"}
CALLS = ("small", "new-shapes", "options")  # what a call costs, which has tables of its own
LOST = 0.9  # a lead under this is listed
TITLES = {
    **{name: name for name in COLOURS},
    "high-rank": "Permutations of rank 2 to 6, 200 MB",
    "vendors": "Vendor formats, 1 to 64 MB, whole-byte types",
    "vendors-4-bit": "The same, 4-bit types",
    "vendors-converting": "The same, between two random types",
    "fresh": "`ascontiguous` with a fresh output, 100 kB to 200 MB",
}
SECTIONS = {
    "softmax": {
        "softmax": "Softmax",
        "softmax-kin": "Log-softmax and the gradients, beside torch eager and compiled",
        "attention": "Masked and causal attention, beside the same",
    },
    "quantizing": {
        "quantize": "Quantising, into a ready destination",
        "quantize-peers": "Into a new one, beside torchao, compressed-tensors or gguf",
        "quantize-compiled": "The same under `torch.compile`, where that works",
        "dequantize": "Dequantising, into a ready destination",
        "dequantize-peers": "Into a new one, beside those peers",
        "dequantize-compiled": "The same under `torch.compile`",
    },
    "moves": {
        "patches": "`rearrange`: images to patches",
        "heads": "`rearrange`: splitting and merging heads",
        "fused": "`concatenate`: q, k and v, or gate and up",
        "paged": "`take` and `put`: pages and tokens of a cache",
    },
    "in-place": {
        "in-place-square": "Transposing a square matrix",
        "in-place-rectangular": "Transposing a rectangular matrix",
        "in-place-scaling": "Scaling",
    },
    "scaling": {"scaling": "Ten times the elements, against ten runs"},
    "export": {
        "export": "Exported with `--cpu native`, beside the Python call",
        "export-dynamic": "The same with `--dynamic`, at the exported extent",
        "export-portable": "Exported for the default CPU, beside the Python call",
        "export-loops": "Exported with `--cpu native`, beside a plain loop at `-O3 -march=native`",
    },
}


def _table(headers, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headers, ["---"] * len(headers), *rows))


def _cells(rows):
    lead, share = figures(rows)
    forms = ((lead, "{:.2f}x"), (share, "{:.0%}"))
    return [
        f"{form} ({form})".format(*each) if each and len(rows) > 1 else form.format(each[0]) if each else ""
        for each, form in forms
    ]


def _machine(run):
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items() if version)
    return f"On `{run['cpu']}`, with {versions}."


def call_tables(run):
    """Return the tables of what a call costs, which are for one thread."""

    def by_job(rows, job_of):
        jobs = {}
        for row in rows:
            jobs.setdefault(job_of(row["case"]), []).append(row)
        return jobs

    def leads(rows):
        return [_cells([row])[0] for row in rows]

    small, new_shapes, options = (run["suites"][name] for name in CALLS)
    small_jobs = by_job(small, lambda case: re.sub(r" \(.*\) of ", ", on arrays of ", case))
    sizes = [re.search(r"\((\d+), (\d+)\)", row["case"]).groups() for row in next(iter(small_jobs.values()))]
    small_headers = ["Call", "ns, smallest", *[f"{rows} x {cols}" for rows, cols in sizes]]
    small_rows = [[job, f"{rows[0]['own'] * 1e9:,.0f}", *leads(rows)] for job, rows in small_jobs.items()]
    new_jobs = by_job(new_shapes, lambda case: case.rpartition(", ")[0])
    new_headers = ["Call", *[row["case"].rpartition(", ")[2] for row in next(iter(new_jobs.values()))]]
    new_rows = [[job, *leads(rows)] for job, rows in new_jobs.items()]
    option_rows = [[row["case"], f"{row['own'] * 1e9:,.0f}", f"{row['peers']['plain'] * 1e9:,.0f}"] for row in options]
    return {
        "small": f"{_machine(run)} The lead is {_cells(small)[0]}.\n\n{_table(small_headers, small_rows)}",
        "new-shapes": f"The lead is {_cells(new_shapes)[0]}.\n\n{_table(new_headers, new_rows)}",
        "options": _table(["Call", "ns", "ns, plain"], option_rows),
    }


def _sides(runs):
    return [
        f"{what}, {run['threads']} thread{'s' * (run['threads'] > 1)}" for run in runs for what in ("Lead", "Of copy")
    ]


def _lost(runs, names):
    rows = [
        [name, f"`{rows[0]['case']}`", *[f"{_cells([o])[0]} {min(o['peers'], key=o['peers'].get)}" for o in rows]]
        for name in names
        for rows in zip(*[run["suites"][name] for run in runs], strict=True)
        if name != "scaling" and any(row["peers"] and min(row["peers"].values()) < LOST * row["own"] for row in rows)
    ]
    return _table(["Suite", "Case", *_sides(runs)[::2]], rows) if rows else ""


def _summary(runs, title, names):
    each = [[row for name in names for row in run["suites"][name]] for run in runs]
    return [title, str(len(each[0])), *[cell for rows in each for cell in _cells(rows)]]


def tables(runs, narrow_runs):
    def narrow_cells(names):
        return [_cells([row for name in names for row in run["suites"].get(name, ())])[1] for run in narrow_runs]

    groups = [(title, [name]) for name, title in TITLES.items()]
    groups.insert(3, ("**those three together**", ["permute", "blocked", "convert"]))
    summary = [[*_summary(runs, title, names), *narrow_cells(names)] for title, names in groups]
    return {
        "summary": f"{_machine(runs[0])} Seeds: {', '.join(map(str, runs[0]['seeds']))}.\n\n"
        + _table(["Suite", "Cases", *_sides(runs), *["Of copy, AVX2"] * len(narrow_runs)], summary),
        "lost": _lost(runs, TITLES),
    }


def section(runs, titles):
    summary = _table(["Suite", "Cases", *_sides(runs)], [_summary(runs, t, [name]) for name, t in titles.items()])
    lost = _lost(runs, titles)
    return "\n\n".join([_machine(runs[0]), summary, *[f"The cases with a lead under {LOST}x:", lost] * bool(lost)])


def save_chart(run):
    import matplotlib  # Only the chart needs it.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.subplots()
    for line, (name, colour) in enumerate(COLOURS.items()):
        rows = run["suites"][name]
        leads, (mean, _) = [figures([row])[0][0] for row in rows], figures(rows)[0]
        axes.scatter(leads, [line + (k % 5 - 2) / 12 for k in range(len(rows))], 14, colour, alpha=0.6, linewidths=0)
        axes.vlines(mean, line - 0.3, line + 0.3, "black")
        axes.annotate(f" {mean:.1f}x", (mean, line - 0.24), fontsize=8)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, 16, 32, 64], [f"{tick:g}x" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_yticks(range(len(COLOURS)), list(COLOURS))
    axes.set_ylim(len(COLOURS) - 0.5, -0.6)
    axes.set_title(
        f"Lead over the best peer: each case, and the mean\n{run['cpu']}, threads: {run['threads']}",
        fontsize=10,
    )
    axes.axvline(1, color="black", linewidth=0.8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "restride"}):
        figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    results, page = [json.loads(Path(name).read_text()) for name in sys.argv[1:]], DOCS / "performance.md"
    text = page.read_text()
    timed, runs = results[0]["suites"].keys(), results[:2]
    has_all = TITLES.keys() <= timed
    written = {name: section(runs, titles) for name, titles in SECTIONS.items() if titles.keys() <= timed}
    written |= (call_tables(results[0]) if set(CALLS) <= timed else {}) | (tables(runs, results[2:]) if has_all else {})
    for name, table in written.items():
        text = re.sub(rf"(<!-- {name} -->).*?(<!-- end -->)", rf"\1\n\n{table}\n\n\2", text, count=1, flags=re.DOTALL)
    page.write_text(text)
    if has_all:
        save_chart(results[0])
