"""A private folder of immutable files, which any number of processes share without locks.

A file is written under a random name and renamed into place, so a reader sees all of it or none. Nothing waits for
anything, so a process that is killed leaves at most a stray temporary file.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import stat
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

from restride.support.forks import unforked

MAX_ENTRY_BYTES = 16 << 20
_TEMPORARY = ".tmp"
_OWN_NAME = re.compile("(restride_)?[0-9a-f]{32}")  # of an entry or a temporary file, without its suffix
_ABANDONED_AFTER = 3600  # seconds

# Without O_NONBLOCK, opening a pipe that lies in an entry's place would wait for ever.
_READ_FLAGS = os.O_RDONLY | sum(getattr(os, flag, 0) for flag in ("O_NONBLOCK", "O_NOFOLLOW", "O_BINARY"))
_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)

_warned: set[Path] = set()


class StoreWarning(RuntimeWarning):
    """The store cannot be used, so restride works from memory."""


class Entry(NamedTuple):
    used: float  # when it was last read or written
    name: str
    nbytes: int


def root() -> Path:
    return _root(os.environ.get("RESTRIDE_CACHE_DIR", ""))


@functools.cache
def _root(setting: str) -> Path:
    with unforked:
        import platformdirs

    return Path(
        os.path.abspath(os.path.expanduser(setting or platformdirs.user_cache_dir("restride", appauthor=False)))
    )


def is_own_name(name: str) -> bool:
    """Whether the store could have chosen this name. Any other file is the user's, and is never listed or removed."""
    return _OWN_NAME.fullmatch(name) is not None


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user or the administrator can have written it. Windows keeps that in access lists."""
    return sys.platform == "win32" or (status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022)


class Folder:
    def __init__(self, store: Path, name: str, suffix: str, most_entries: int, most_bytes: int) -> None:
        self._store, self.path, self.suffix = store, store / name, suffix
        self._most_entries, self._most_bytes, self._writes = most_entries, most_bytes, 0

    def untrusted_reason(self) -> str | None:
        """Why the folder must not be used, if it must not."""
        for path in (self._store, self.path):
            with contextlib.suppress(OSError):
                if not _is_private(path.stat()):
                    return f"other users can write to {path}, and so could plant code there"
        return None

    def _is_trusted(self) -> bool:
        if reason := self.untrusted_reason():
            self._warn(reason)
        return reason is None

    def read(self, name: str, *, counts_as_use: bool = True) -> bytes | None:
        path = self.path / (name + self.suffix)
        if not self._is_trusted():
            return None
        try:
            descriptor = os.open(path, _READ_FLAGS)
        except OSError:
            return None
        try:
            status = os.fstat(descriptor)
            if not (stat.S_ISREG(status.st_mode) and _is_private(status) and status.st_size <= MAX_ENTRY_BYTES):
                return None
            if counts_as_use:
                with contextlib.suppress(OSError):
                    os.utime(path)
            return os.read(descriptor, status.st_size)
        except OSError:
            return None
        finally:
            os.close(descriptor)

    def write(self, name: str, content: bytes) -> bool:
        if not self._is_trusted():
            return False
        path, temporary = self.path / (name + self.suffix), self.path / (os.urandom(16).hex() + _TEMPORARY)
        try:
            self._store.mkdir(0o700, parents=True, exist_ok=True)
            self.path.mkdir(0o700, exist_ok=True)
            with open(os.open(temporary, _WRITE_FLAGS, 0o600), "wb") as file:
                file.write(content)
            os.replace(temporary, path)
        except OSError as error:
            self._warn(f"it cannot write to {self.path} ({error.strerror})")
            return False
        finally:
            _remove(temporary)
        if self._writes % 16 == 0:
            self._prune()
        self._writes += 1
        return True

    def remove(self, name: str) -> bool:
        return _remove(self.path / (name + self.suffix))

    def entries(self, suffix: str | None = None) -> list[Entry]:
        """List the store's own files, most recently used first."""
        found, suffix = [], suffix or self.suffix
        with contextlib.suppress(OSError), os.scandir(self.path) as listing:
            for each in listing:
                with contextlib.suppress(OSError):
                    name = each.name.removesuffix(suffix)
                    if each.name.endswith(suffix) and is_own_name(name):
                        status = each.stat(follow_symlinks=False)
                        found.append(Entry(status.st_mtime, name, status.st_size))
        return sorted(found, reverse=True)

    def _prune(self) -> None:
        total = 0
        for count, entry in enumerate(self.entries(), 1):
            total += entry.nbytes
            if count > self._most_entries or total > self._most_bytes:
                self.remove(entry.name)
        self._remove_temporaries(time.time() - _ABANDONED_AFTER)

    def _remove_temporaries(self, before: float) -> None:
        for entry in self.entries(_TEMPORARY):
            if entry.used < before:
                _remove(self.path / (entry.name + _TEMPORARY))

    def clear(self) -> int:
        """Remove our own files, and nothing else that may lie here."""
        self._remove_temporaries(time.time())
        return sum(self.remove(entry.name) for entry in self.entries())

    def _warn(self, reason: str) -> None:
        if self._store in _warned:
            return
        _warned.add(self._store)
        message = (
            f"restride is working from memory, because {reason}. Results are the same, but each process compiles its "
            "kernels again. Set RESTRIDE_CACHE_DIR to a folder that only you can write to."
        )
        try:
            warnings.warn(message, StoreWarning, stacklevel=1)
        except StoreWarning:  # warnings are errors here, but the call must still succeed
            print(message, file=sys.stderr)


def _remove(path: Path) -> bool:
    try:
        path.unlink()
    except OSError:
        return False
    return True
