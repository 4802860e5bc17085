import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest

import restride as rs
from restride.runtime.cache import forget_plans

from support import arm
from support.emulation import can_run, emulating
from support.targets import ARM

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An empty store, for this process and its children."""
    monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path / "store"))
    forget_plans()
    yield tmp_path / "store"
    forget_plans()


@pytest.fixture
def cpu(request, tmp_path):
    """The target that a test was parametrised with, made to run here. None is this CPU."""
    target = request.param
    is_required = target is ARM and os.environ.get("CI")  # CI installs the tools, and must not pass without them
    if not (can_run(target) or is_required):
        pytest.skip(f"{arm.TOOLS} are not installed" if target is ARM else "this CPU has no AVX2")
    with emulating(target, tmp_path):
        yield target


@pytest.fixture
def set_threads():
    before = rs.get_threads()
    yield rs.set_threads
    rs.set_threads(before)


@pytest.fixture
def python():
    """Run code in a fresh interpreter, and give what it printed."""

    def run(code, *, prefix=(), timeout=120, **environment):
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parent)} | environment
        done = subprocess.run(
            [*prefix, sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=timeout
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a command, and give its exit code, output and errors."""
    from restride.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["restride", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return (stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def spoil(monkeypatch):
    """Make every kernel that the drivers run get one byte of its output wrong."""
    from restride.drivers.runner import Trial

    def at(byte, honest=Trial.run):
        def run(trial):
            honest(trial)
            trial.buffers[-1][byte] ^= 0x40

        monkeypatch.setattr(Trial, "run", run)

    return at
