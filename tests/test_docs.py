"""The examples in the README and the docs are run, and must print what they show."""

import doctest
import re
import runpy
import shlex
import subprocess
import sys

import pytest

from support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    if page == ROOT / "docs/gpu.md":
        pytest.importorskip("triton", reason="`make test-gpu` installs Triton, and runs this")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```(python|console)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    assert all(block.startswith(">>> " if kind == "python" else "$ restride ") for kind, block in blocks)
    text = re.sub(
        r"^\$ restride (.*)", lambda line: f">>> run({line[1]!r})", "\n".join(b for _, b in blocks), flags=re.M
    )
    text = re.sub(r"^\.\.\.$", "<ANYTHING>", text, flags=re.M)

    def run(command):
        done = subprocess.run([sys.executable, "-m", "restride", *shlex.split(command)], capture_output=True, text=True)
        print(*[line.rstrip() for line in (done.stdout + done.stderr).splitlines() if line.strip()], sep="\n")

    examples = doctest.DocTestParser().get_doctest(text, {"run": run}, page.name, str(page), 0)
    for example in examples.examples:
        example.want = example.want.replace("<ANYTHING>\n", "...")
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"`[^`\n]+`", "", page.read_text(encoding="utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for name, anchor in re.findall(r"\]\(([\w./]*)#([^)]+)\)", page.read_text(encoding="utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / (name or page.name)).read_text(encoding="utf-8"), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], name


def test_generated_pages_are_current():
    pages = runpy.run_path(ROOT / "tools/generate_docs.py")["pages"]()
    assert {name: (ROOT / "docs" / name).read_text(encoding="utf-8") for name in pages} == pages, "run make docs"
