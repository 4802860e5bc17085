"""Keeps every test, those in docstrings too, out of the user's own store."""

import pytest


@pytest.fixture(scope="session", autouse=True)
def _own_store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RESTRIDE_CACHE_DIR", str(tmp_path_factory.mktemp("store")))
        patch.delenv("RESTRIDE_VERBOSE", raising=False)
        yield
