"""Tuning records on disk: JSON, one for each problem and CPU, meant to be read by every later release."""

from __future__ import annotations

import functools
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from restride.store.folder import Folder, root

FORMAT, VERSION = "restride-tuning", 1
MAX_TUNINGS, MAX_BYTES = 16384, 16 << 20


class Record(NamedTuple):
    key: str
    cpu: str
    choices: dict[str, Any]
    speedup: float  # over the planner's own schedule, when it was measured

    @property
    def name(self) -> str:
        return name_of(self.key, self.cpu)


def name_of(key: str, cpu: str) -> str:
    return hashlib.sha256(f"{cpu}\n{key}".encode(errors="replace")).hexdigest()[:32]


def _checksum(record: Record) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:16]


def serialize(record: Record) -> bytes:
    fields = {"format": FORMAT, "version": VERSION, **record._asdict(), "checksum": _checksum(record)}
    return (json.dumps(fields, indent=2) + "\n").encode()


def parse(name: str, content: bytes | None) -> Record | None:
    try:
        fields = json.loads(content or b"")
        record = Record(*[fields[field] for field in Record._fields])
        whole = (fields["format"], fields["version"], fields["checksum"]) == (FORMAT, VERSION, _checksum(record))
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    typed = all(map(isinstance, record, (str, str, dict, int | float)))
    return record if whole and typed and record.name == name else None


class Tunings:
    """The folder is listed once, so that a problem with no record costs no trip to the disk."""

    def __init__(self, store: Path) -> None:
        self.folder = Folder(store, "tunings", ".json", MAX_TUNINGS, MAX_BYTES)
        self._names = {entry.name for entry in self.folder.entries()}
        self._own: dict[str, Record] = {}  # made by this process, which uses them even if the disk refused them

    def __bool__(self) -> bool:
        return bool(self._names)

    def load(self, key: str, cpu: str) -> Record | None:
        name = name_of(key, cpu)
        return self._own.get(name) or (parse(name, self.folder.read(name)) if name in self._names else None)

    def save(self, record: Record) -> bool:
        self._own[record.name] = record
        self._names.add(record.name)
        return self.folder.write(record.name, serialize(record))

    def remove(self, key: str, cpu: str) -> None:
        self._own.pop(name_of(key, cpu), None)
        self.folder.remove(name_of(key, cpu))


def tunings() -> Tunings:
    return _tunings(root())


_tunings = functools.cache(Tunings)
