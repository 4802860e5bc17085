"""Running the kernels for other CPUs on this machine."""

import contextlib
import shutil

import pytest

from restride.cpu.target import host

from support import arm, avx512
from support.targets import ARM, BASELINE


def can_run(cpu):
    if cpu is ARM:
        return all(map(shutil.which, arm.TOOLS))
    return cpu in (None, BASELINE) or host().has("avx2")


@contextlib.contextmanager
def emulating(cpu, folder):
    """Make the kernels for `cpu` run on this machine. `folder` holds the emulator's files."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if cpu is ARM:
            monkeypatch.setattr(arm, "folder", folder)
        elif cpu not in (None, BASELINE):
            avx512.emulate(monkeypatch)
        yield
