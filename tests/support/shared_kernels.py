"""One folder of compiled kernels for all the pytest workers and runs of a checkout. `pytest --cache-clear` empties it.

Only pytest's own processes use the folder, and only for kernels. Everything else stays in the session's temporary
store: a tuning record would change the plans of later runs, and a child process would evict kernels down to
`MOST_KERNELS`, which is fewer than the quick tests alone compile.
"""

import hashlib
import math
import shutil
from pathlib import Path

from restride.cpu import compiler
from restride.store import kernels
from restride.store.folder import Folder, root

# These helpers change the code that is emitted for the made-up targets, and the key of a kernel does not cover them.
_EMITTING_HELPERS = ("avx512.py", "targets.py")


class UnboundedFolder(Folder):
    """A folder that evicts nothing. The fixed seeds of the tests bound its size."""

    def __init__(self, store):
        super().__init__(store, "kernels", ".kernel", max_entries=math.inf, max_bytes=math.inf)

    def _prune(self):
        """Skip the listing of the folder, which would take nearly as long as compiling."""


def _generation():
    """Return a name that changes whenever the stored kernels become invalid."""
    digest = hashlib.sha256(compiler._generator().encode())
    for name in _EMITTING_HELPERS:
        digest.update(Path(__file__).with_name(name).read_bytes())
    return digest.hexdigest()[:16]


def share_kernels(parent, monkeypatch):
    """Redirect the kernels of the current store to a folder in `parent`, and delete the kernels of older source.

    A test that sets another store, as the `store` fixture does, is not redirected.
    """
    shared_store = parent / _generation()
    for path in parent.iterdir():
        if path != shared_store:
            shutil.rmtree(path, ignore_errors=True)
    shared_folder = UnboundedFolder(shared_store)
    session_store = root()
    usual_folder = kernels.folder
    monkeypatch.setattr(kernels, "folder", lambda: shared_folder if root() == session_store else usual_folder())
