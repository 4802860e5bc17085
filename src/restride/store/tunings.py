"""Tuning records on disk: one JSON file for each problem and CPU, in a format that every later release must read."""

from __future__ import annotations

import functools
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from restride.store.folder import Folder, root

FORMAT = "restride-tuning"
VERSION = 1
MAX_TUNINGS = 16384
MAX_BYTES = 16 << 20


class TuningRecord(NamedTuple):
    """The fastest planner choices that were measured for one problem's key on one CPU."""

    key: str
    cpu: str
    choices: dict[str, Any]
    speedup: float  # The measured speedup over the planner's default schedule.

    @property
    def name(self) -> str:
        return _entry_name(self.key, self.cpu)


def _entry_name(key: str, cpu: str) -> str:
    return hashlib.sha256(f"{cpu}\n{key}".encode(errors="replace")).hexdigest()[:32]


def _checksum(record: TuningRecord) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:16]


def serialize(record: TuningRecord) -> bytes:
    fields = {"format": FORMAT, "version": VERSION, **record._asdict(), "checksum": _checksum(record)}
    return (json.dumps(fields, indent=2) + "\n").encode()


def parse(name: str, content: bytes | None) -> TuningRecord | None:
    """Return the record in an entry, or None if the entry is missing, damaged or stored under the wrong name."""
    try:
        fields = json.loads(content or b"")
        record = TuningRecord(*[fields[field] for field in TuningRecord._fields])
        is_intact = (fields["format"], fields["version"], fields["checksum"]) == (FORMAT, VERSION, _checksum(record))
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    has_right_types = all(map(isinstance, record, (str, str, dict, int | float)))
    return record if is_intact and has_right_types and record.name == name else None


class Tunings:
    """The tuning records of one store. The folder is listed once, so a problem with no record costs no disk access."""

    def __init__(self, store: Path) -> None:
        self.folder = Folder(store, "tunings", ".json", MAX_TUNINGS, MAX_BYTES)
        self._names = {entry.name for entry in self.folder.entries()}
        # This process uses the records that it made, even if they could not be written to disk.
        self._saved_here: dict[str, TuningRecord] = {}

    def __bool__(self) -> bool:
        return bool(self._names)

    def load(self, key: str, cpu: str) -> TuningRecord | None:
        name = _entry_name(key, cpu)
        if name in self._saved_here:
            return self._saved_here[name]
        return parse(name, self.folder.read(name)) if name in self._names else None

    def save(self, record: TuningRecord) -> bool:
        self._saved_here[record.name] = record
        self._names.add(record.name)
        return self.folder.write(record.name, serialize(record))

    def remove(self, key: str, cpu: str) -> None:
        name = _entry_name(key, cpu)
        self._saved_here.pop(name, None)
        self.folder.remove(name)


def tunings() -> Tunings:
    """Return the tuning records of the current store."""
    return _tunings(root())


_tunings = functools.cache(Tunings)
