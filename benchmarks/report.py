"""Write the tables of docs/performance.md, and its chart, from the results of `make bench`.

python benchmarks/report.py build/bench-1.json build/bench-2.json

Results of only the suites in `CALLS` rewrite only their table.
"""

import json
import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

from run import figures

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = {"permute": "#1f77b4", "blocked": "#2ca02c", "convert": "#9467bd", "zeropad": "#8c564b", "softmax": "#e08214"}
CALLS = ("small", "options", "new-shapes")  # what a call costs, which has a table of its own
TITLES = {
    **{name: name for name in COLOURS},
    "high-rank": "Permutations of rank 2 to 6, 200 MB",
    "vendors": "Vendor formats, 1 to 64 MB, whole-byte types",
    "vendors-4-bit": "The same, 4-bit types",
    "vendors-converting": "The same, between two random types",
    "fresh": "`ascontiguous` with a fresh output, 100 kB to 200 MB",
    "scaling": "Ten times the elements, against ten runs",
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


def calls_table(runs):
    headers = [
        f"{what}, {run['threads']} thread{'s' * (run['threads'] > 1)}" for run in runs for what in ("µs", "Ratio")
    ]
    rows = []
    for name in CALLS:
        for each in zip(*[run["suites"][name] for run in runs], strict=True):
            times = [(row["own"], *row["peers"].values()) for row in each]
            cells = [cell for own, peer in times for cell in (f"{own * 1e6:,.1f}", f"{own / peer:.2f}")]
            rows.append([each[0]["case"], *each[0]["peers"], *cells])
    return {"calls": f"{_machine(runs[0])}\n\n{_table(['Case', 'Against', *headers], rows)}"}


def tables(runs):
    sides = [
        f"{what}, {run['threads']} thread{'s' * (run['threads'] > 1)}" for run in runs for what in ("Lead", "Of copy")
    ]
    groups = [(TITLES[name], [run["suites"][name] for run in runs]) for name in TITLES]
    three = [[row for name in ("permute", "blocked", "convert") for row in run["suites"][name]] for run in runs]
    groups.insert(3, ("**those three together**", three))
    summary = [[title, str(len(each[0])), *[cell for rows in each for cell in _cells(rows)]] for title, each in groups]
    lost = [
        [
            name,
            f"`{rows[0]['case']}`",
            *[f"{_cells([row])[0]} {min(row['peers'], key=row['peers'].get)}" for row in rows],
        ]
        for name in TITLES
        for rows in zip(*[run["suites"][name] for run in runs], strict=True)
        if name != "scaling" and any(row["peers"] and min(row["peers"].values()) < row["own"] for row in rows)
    ]
    return {
        "summary": f"{_machine(runs[0])}\n\n{_table(['Suite', 'Cases', *sides], summary)}",
        "lost": _table(["Suite", "Case", *sides[::2]], lost),
    }


def chart(run):
    figure = Figure(figsize=(9, 9.5), layout="constrained")
    axes, labels = figure.subplots(), []
    for name, colour in COLOURS.items():
        rows = run["suites"][name]
        leads = [figures([row])[0][0] for row in rows]
        bars = axes.barh(
            range(len(labels), len(labels) + len(rows)), [x - 1 for x in leads], left=1, color=colour, label=name
        )
        axes.bar_label(bars, [f"{lead:.1f}" for lead in leads], padding=2, fontsize=8)
        labels += [row["case"] for row in rows]
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, 16], [f"{tick:g}x" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.set(ylim=(len(labels), -1), xlim=(0.5, 32))
    axes.set_title(
        f"Speed over the best of oneDNN, ONNX Runtime, torch and NumPy\n{run['cpu']}, threads: {run['threads']}",
        fontsize=10,
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.legend(loc="lower right")
    return figure


if __name__ == "__main__":
    import matplotlib

    results, page = [json.loads(Path(name).read_text()) for name in sys.argv[1:]], DOCS / "performance.md"
    text = page.read_text()
    has_all = TITLES.keys() <= results[0]["suites"].keys()
    for name, table in (calls_table(results) | (tables(results) if has_all else {})).items():
        text = re.sub(rf"(<!-- {name} -->).*?(<!-- end -->)", rf"\1\n\n{table}\n\n\2", text, count=1, flags=re.DOTALL)
    page.write_text(text)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "restride"}):
        if has_all:
            chart(results[0]).savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})
