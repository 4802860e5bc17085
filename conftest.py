"""What applies to every test, including doctests."""

import gc

import pytest

from support.shared_kernels import share_kernels


def pytest_collection_finish():
    """Exempt the imported libraries from garbage collection. Walking torch's objects took an eighth of the time."""
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.fixture(scope="session", autouse=True)
def _session_store(pytestconfig, tmp_path_factory):
    """Keep the tests out of the user's own store."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path_factory.mktemp("store")))
        monkeypatch.delenv("RESTRIDE_VERBOSE", raising=False)
        if pytestconfig.pluginmanager.has_plugin("cacheprovider"):
            share_kernels(pytestconfig.cache.mkdir("restride"), monkeypatch)
        yield
