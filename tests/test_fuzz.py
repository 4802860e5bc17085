"""`make fuzz` is not part of CI, so these tests check that it is complete and still runs."""

import re
import subprocess
import sys

import pytest

from support import properties
from support.paths import ROOT


def test_every_random_property_is_fuzzed():
    helpers = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests/support").glob("*.py"))
    defined = set(re.findall(r"^def (check_random_\w+)", helpers, re.MULTILINE))
    assert defined <= {check.__name__ for check in properties.CPU_PROPERTIES}


@pytest.mark.slow
def test_each_property_passes_on_the_cpu_that_its_seed_chooses(tmp_path):
    for seed in range(2 * len(properties.CPU_PROPERTIES)):
        properties.check_on_cpu(seed, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "parsers"])
def test_the_command_runs(name):
    command = [sys.executable, ROOT / "tools/fuzz.py", "0.02", "0", "--only", name]
    assert "found no fault" in subprocess.check_output(command, text=True)
