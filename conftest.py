"""Keep every test, including doctests, out of the user's own store."""

import pytest

from support.shared_kernels import share_kernels


@pytest.fixture(scope="session", autouse=True)
def _session_store(pytestconfig, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path_factory.mktemp("store")))
        monkeypatch.delenv("RESTRIDE_VERBOSE", raising=False)
        if pytestconfig.pluginmanager.has_plugin("cacheprovider"):
            share_kernels(pytestconfig.cache.mkdir("restride"), monkeypatch)
        yield
